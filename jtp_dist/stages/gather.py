"""The last stage: decide each tag, and publish the release."""

import logging
import time
from collections import ChainMap
from functools import cached_property
from typing import TYPE_CHECKING, Any

from jtp_dist.features.cache import FeatureCache
from jtp_dist.library.image_table import hex_hashes, raw_hashes
from jtp_dist.missing_labels.stored import add_priors
from jtp_dist.release import gate
from jtp_dist.release.publish import ReleaseDraft, publish
from jtp_dist.runtime import logs, stop
from jtp_dist.runtime.world import LocalRank
from jtp_dist.stages.opened_plan import OpenedPlan, PartProgress
from jtp_dist.workspace.checkpoints import Checkpoint
from jtp_dist.workspace.plans import STAGES, GatherRecord, JobDescription, PartRecord, PlannedTag
from jtp_dist.workspace.releases import Decision, ReleaseState, StoredRelease
from jtp_dist.workspace.report import BadImage, Images, PartReport, Report, TagReport, add_phases

if TYPE_CHECKING:
    from jtp_dist.features.scorer import Scorer

log = logging.getLogger(__name__)

_MAX_UNREADABLE_SHARE = 0.1  # Of a class in a split. More than this gives a warning.


def gather(opened: OpenedPlan, local: LocalRank) -> Report:
    with opened.workspace.locked(), logs.collected() as warnings:
        before = StoredRelease.current(opened.workspace)
        gathering = _Gathering(opened, before, local)
        if not all(record.done or record.error is None for record in gathering.all_records):
            opened.check_sources()  # If that is why a part failed, nothing is published.
        report = publish(opened.workspace, gathering.draft(warnings), [before] if before else [])
        GatherRecord(sequence=opened.planning.sequence, release=report.release).write(opened.folder.gathered)
    return report


class _Gathering:
    def __init__(self, opened: OpenedPlan, before: StoredRelease | None, local: LocalRank) -> None:
        self._began = time.monotonic()
        self._opened = opened
        self._plan = opened.plan
        self._before = before
        self._local = local
        self._records = {stage: [opened.folder.record(stage, k) for k in range(opened.plan.parts)] for stage in STAGES}
        self.all_records: list[PartRecord] = [record for stage in STAGES for record in self._records[stage]]
        self._sequence = opened.planning.sequence
        self._pinned_paths: dict[str, str] = {}
        self._state = self._newest_state()
        carried = before if before and before.state.base.key == self._state.base.key else None
        decisions = carried.state.tags if carried else {}
        self._decisions = {name: decisions[name] for name in self._state.listed if name in decisions}
        self._heads = {name: path for name in self._decisions if carried and (path := carried.checkpoint_path(name))}
        for name, decision in self._decisions.items():
            if decision.head and name not in self._heads:  # Its checkpoint is lost.
                self._decisions[name] = Decision(sequence=decision.sequence, failure=decision.failure)

    def _newest_state(self) -> ReleaseState:
        """The base and the list of tags are the newest planning's, in whichever order plans are gathered."""
        if self._before and max(self._before.state.sequence, self._before.state.rolled_back) > self._sequence:
            log.warning("plan %s is older than the current release's, whose heads stay", self._opened.folder.id)
            return self._before.state
        shared = {name: getattr(self._plan, name) for name in JobDescription.model_fields}
        return ReleaseState(sequence=self._sequence, previous=None, changed_in=0, tags={}, **shared)

    def draft(self, warnings: list[str]) -> ReleaseDraft:
        opened = self._opened
        results = {name: opened.result(name) for name, planned in self._plan.tags.items() if planned.action == "train"}
        add_priors(results.values(), (path for name, path in self._heads.items() if name not in results))
        tags = {}
        for name in self._state.listed:
            stop.check()
            decided_later = name in self._decisions and self._decisions[name].sequence > self._sequence
            if name in self._plan.tags and not decided_later and self._plan.base.key == self._state.base.key:
                tags[name] = self._decide(self._plan.tags[name])
            elif name in self._decisions and self._decisions[name].is_reported:
                tags[name] = TagReport(status="unchanged")
        by_age: list[Any] = [self._pinned_paths | (self._before.paths if self._before else {}), opened.paths]
        parts_warned = [warning for record in self.all_records for warning in record.warnings]
        report = Report(
            plan=opened.folder.id,
            images=count_images(opened, self.all_records),
            parts=[self._part(part) for part in range(self._plan.parts)],
            tags=tags,
            plan_seconds=opened.planning.seconds,
            gather_seconds=time.monotonic() - self._began,
            warnings=list(dict.fromkeys([*opened.planning.warnings, *parts_warned, *warnings])),
        )
        return ReleaseDraft(
            state=self._state.model_copy(update={"tags": self._decisions}),
            heads={name: self._heads[name] for name in tags if name in self._heads},
            report=report,
            paths=ChainMap(*(by_age[::-1] if self._state.sequence == self._sequence else by_age)),
            thumbnails=opened.settings.thumbnails,
        )

    def _decide(self, planned: PlannedTag) -> TagReport:
        name = planned.tag.name
        today = planned.model_dump(include={"prevalence", "warnings", "waiting"})
        today |= {"sequence": self._sequence, "failure": None}
        decision = self._decisions[name] = self._decisions.get(name, Decision(sequence=0)).model_copy(update=today)
        if planned.tag.pin and planned.action == "keep":
            return self._pin(name, planned.tag.pin)
        same = (
            planned.action != "refuse"
            and decision.decided == planned.inputs
            and ((planned.tag.gate and not planned.accepts_labels) or not decision.held)
        )
        if same:  # A decision of format 1 learns these here.
            self._decisions[name] = decision.model_copy(update=planned.model_dump(include={"trained_with", "curated"}))
        if same or (planned.action == "keep" and (decision.head or decision.held)):
            return TagReport(status="unchanged")
        new = self._result(planned)
        if isinstance(new, str):
            planned_facts = planned.model_dump(include={"part", "train", "validation", "test"})
            return TagReport(status="failed", reason=new, **planned_facts)
        verdict = self._judge(planned, new) if planned.tag.gate else gate.Verdict()
        decided: dict[str, Any] = planned.model_dump(include={"trained_with", "curated", "agreement"}) | {
            "decided": planned.inputs if new.record.final else None,
            "held": bool(verdict.held_because),
            "pinned": None,
            "reason": f"a newer head was held back: {verdict.held_because}",
        }
        if not verdict.held_because:
            self._heads[name] = self._opened.result(name)
            decided |= {
                "head": planned.inputs.key,
                "restored": False,
                "reason": "its first head" if decision.head is None else f"trained again: {planned.why}",
            }
        self._decisions[name] = decision.model_copy(update=decided)
        return TagReport(
            status="held" if verdict.held_because else "promoted",
            reason=verdict.held_because,
            why=planned.why,
            part=planned.part,
            seconds=new.record.seconds,
            warnings=[warning for warning in (verdict.warning, _unreadable_warning(planned, new)) if warning],
        )

    def _pin(self, name: str, number: int) -> TagReport:
        """Serve the head that the tag had in release `number`."""
        decision = self._decisions[name]
        if decision.pinned == number:
            return TagReport(status="unchanged")
        release = StoredRelease.open(self._opened.workspace, number)
        head = release.checkpoint_path(name) if release else None
        if release is None or head is None:
            return TagReport(status="failed", reason=f"pin: release {number} has lost its head for the tag")
        self._heads[name] = head
        self._pinned_paths |= release.paths
        reason = f"pinned to release {number}"
        pinned = release.state.tags[name].model_dump(include={"head", "weak", "trained_with", "curated", "agreement"})
        pinned |= {"pinned": number, "reason": reason}
        # With nothing decided, the tag is trained as soon as the pin goes.
        self._decisions[name] = decision.model_copy(update=pinned | {"decided": None, "held": False, "restored": False})
        return TagReport(status="unchanged" if decision.head == pinned["head"] else "promoted", why=reason)

    def _result(self, planned: PlannedTag) -> Checkpoint | str:
        """The tag's new head, or why there is none."""
        name = planned.tag.name
        record = PartRecord() if planned.part is None else self._records["train"][planned.part]
        if planned.action == "refuse" or name in record.failures:
            return record.failures.get(name) or str(planned.why)
        result = Checkpoint.read_if_intact(self._opened.result(name))
        if result and (result.record.final or name in record.trained):
            return result
        if planned.part is None or record.done:
            return "its checkpoint is lost or damaged. The next run trains it again"
        return f"train part {planned.part} did not finish: {record.error or 'it has not run'}"

    def _judge(self, planned: PlannedTag, new: Checkpoint) -> gate.Verdict:
        name = planned.tag.name
        published_path = self._heads.get(name)
        against_built_in = gate.judge_against_built_in(new)
        if published_path is None or against_built_in.held_because:
            return against_built_in
        if self._before and self._before.state.max_seqlen != self._plan.max_seqlen:
            return gate.Verdict(warning="promoted without the gate: the published head is for another max_seqlen")
        published = Checkpoint.read(published_path)
        if not planned.accepts_labels and not self._decisions[name].weak:
            on_accepted_labels = gate.judge_on_accepted_labels(new, published)
            if on_accepted_labels.held_because:
                return on_accepted_labels
        baseline = gate.stored_baseline(self._opened.workspace, new, published)
        if baseline is None:  # Another head was published since the train stage.
            gate.score_baselines([(new, published)], *self._cache_and_scorer)
            baseline = gate.stored_baseline(self._opened.workspace, new, published)
        if baseline is None:
            return gate.Verdict(warning="promoted without the gate: some validation images are gone")
        return gate.judge(new, published, baseline)

    @cached_property
    def _cache_and_scorer(self) -> tuple[FeatureCache, "Scorer"]:
        return self._opened.cache(self._local, PartProgress()), self._opened.scorer(self._local)

    def _part(self, part: int) -> PartReport:
        extract, train = (self._records[stage][part] for stage in STAGES)
        return PartReport(
            extracted=len({*extract.extracted, *train.extracted}),
            seconds=round(extract.seconds + train.seconds, 3),
            extract_seconds=extract.seconds,
            train_seconds=train.seconds,
            error=train.error or extract.error,
            phases=add_phases(extract.phases, train.phases),
            device=train.device or extract.device,
            dtype=train.dtype or extract.dtype,
            backend=train.backend,
        )


def count_images(opened: OpenedPlan, records: list[PartRecord]) -> Images:
    store = opened.store()
    used = opened.selection.used
    present = store.has(used.hashes)
    extracted = used.search.numbers(raw_hashes({image for record in records for image in record.extracted}))
    extracted_count = int(present[extracted[extracted >= 0]].sum())
    reasons = {image: reason for record in records for image, reason in record.unavailable.items()}

    def listed(why: dict[str, str]) -> list[BadImage]:
        rows = sorted((opened.paths[image], reason) for image, reason in why.items() if image in used)
        return [BadImage(path=path, reason=reason) for path, reason in rows]

    return Images(
        total=len(used),
        cached=int(present.sum()) - extracted_count,
        extracted=extracted_count,
        rejected=listed(store.rejected),
        lacking=listed({image: reasons[image] for image in store.missing(reasons)}),
        blank=sorted(opened.paths[image] for image in hex_hashes(used.hashes[store.blank(used.hashes)])),
        skipped=opened.planning.skipped,
    )


def _unreadable_warning(planned: PlannedTag, new: Checkpoint) -> str | None:
    for split in ("train", "validation"):
        for kind, had in new.split(split).counts:
            if had < (1 - _MAX_UNREADABLE_SHARE) * (wanted := getattr(getattr(planned, split), kind)):
                return f"only {had} of its {wanted} {kind} {split} images could be read"
    return None
