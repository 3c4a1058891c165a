"""Which tags a plan trains, keeps or refuses, given the current release. docs/operations.md has the rules."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jtp_dist.errors import InputError
from jtp_dist.library.split import TagSplits
from jtp_dist.model.locate import BaseId
from jtp_dist.runtime import stop
from jtp_dist.stages.changes import DEFINITION, IMAGE_SETTINGS, LabelChanges, LabelComparison
from jtp_dist.workspace.plans import PlannedTag
from jtp_dist.workspace.releases import Decision, StoredRelease

_CURE = "Repair the labels, or give --accept-labels if they are right"


@dataclass(frozen=True, kw_only=True)
class PlanOptions:
    tags: Sequence[str] = ()
    force: bool = False
    rebuild_cache: bool = False
    allow_shrink: bool = False
    retrain: bool = False
    accept_labels: bool = False


@dataclass(frozen=True)
class Refresh:
    release: StoredRelease | None
    base: BaseId
    comparison: LabelComparison
    options: PlanOptions

    def decide(
        self, drafted: Sequence[PlannedTag], splits: Mapping[str, TagSplits], fallen: Collection[str]
    ) -> dict[str, PlannedTag]:
        """`drafted` are the tags as a first run would plan them: each to be trained, or refused.

        The `fallen` ones have too few images for their rule, and are left out unless broken labels are the cause.
        """
        unpinned = [planned for planned in drafted if not planned.tag.pin]
        changes = {planned.tag.name: self._changes(planned, splits[planned.tag.name]) for planned in unpinned}
        faults = self._label_faults(unpinned, changes, splits)
        if faults and not self.options.accept_labels and self.release and self.release.state.base.key != self.base.key:
            # A release for the new base could keep no head, and so nothing to judge the labels by.
            raise InputError(
                f"the base changed, and the labels of {min(faults)} look broken: {faults[min(faults)]}. {_CURE}."
            )
        decided = {}
        for planned in drafted:
            name = planned.tag.name
            is_broken = name in faults and not self.options.accept_labels
            if planned.tag.pin:
                update = self._pinned(name, planned.tag.pin)
            elif is_broken and (name in fallen or len(splits[name].positives)):
                update = {"action": "refuse", "why": f"its labels look broken: {faults[name]}. {_CURE}"}
            elif name in fallen:
                continue
            else:
                update = self._unpinned(planned, changes[name], accepted=name in faults)
            decided[name] = planned.model_copy(update=update)
        return decided

    def _decision(self, name: str) -> Decision:
        return (self.release.state.tags.get(name) if self.release else None) or Decision(sequence=0)

    def _changes(self, planned: PlannedTag, splits: TagSplits) -> LabelChanges | None:
        """None if there is no training to compare with, or its images are exactly today's."""
        decided = self._decision(planned.tag.name).decided
        if self.release is None or (decided and decided.images == planned.inputs.images):
            return None
        stop.check()
        then = self.release.last_trained(planned.tag.name)
        return self.comparison.changes(then, splits) if then else None

    def _changed_settings(self, planned: PlannedTag) -> set[str]:
        before, now = self._decision(planned.tag.name).trained_with, planned.trained_with
        if before is None or now is None:
            return set()
        return {key for key in before | now if before.get(key) != now.get(key)}

    def _label_faults(
        self, tags: Sequence[PlannedTag], changes: Mapping[str, LabelChanges | None], splits: Mapping[str, TagSplits]
    ) -> dict[str, str]:
        """Why each tag's labels look broken. If most tags' do, no tag whose labels are new or changed is trusted."""
        faults = {}
        same_meaning = [planned for planned in tags if not self._changed_settings(planned) & DEFINITION]
        for name in (planned.tag.name for planned in same_meaning):
            own = changes[name]
            if (
                own
                and (fault := own.fault(self._decision(name).agreement, self.options.allow_shrink))
                and not self._suits_restored_head(name, splits[name])
            ):
                faults[name] = fault
        with_heads = sum(bool(self._decision(planned.tag.name).head) for planned in same_meaning)
        if len(faults) > max(1, with_heads / 2):
            general = f"those of {len(faults)} of the {with_heads} tags with a head do, such as {min(faults)}"
            for name in (planned.tag.name for planned in tags):
                if changes[name] or not self._decision(name).head:
                    faults.setdefault(name, general)
        return faults

    def _suits_restored_head(self, name: str, splits: TagSplits) -> bool:
        """After a rollback of a head that learnt broken labels, their repair must not look like a second breakage."""
        served = self.release.checkpoint(name) if self.release and self._decision(name).restored else None
        return served is not None and not self.comparison.changes(served, splits).fault(1, self.options.allow_shrink)

    def _pinned(self, name: str, number: int) -> dict[str, Any]:
        served = self.release if self._decision(name).pinned == number else None
        release = served or (self.release and StoredRelease.open(self.release.workspace, number))
        if release is None or release.checkpoint(name) is None:
            why = f"pin: there is no release {number} with a head for it. See jtp-dist history"
        elif release.state.base.key != self.base.key:
            why = f'pin: its head in release {number} is for another base, "{release.state.base.title}"'
        else:
            return {"action": "keep", "why": None if served else f"pinned to release {number}", "warnings": []}
        return {"action": "refuse", "why": why}

    def _unpinned(self, planned: PlannedTag, changes: LabelChanges | None, accepted: bool) -> dict[str, Any]:
        reasons = self._reasons(planned, changes) or ([str(changes)] if accepted and changes else [])
        if not reasons:
            return {"action": "keep", "why": None, "waiting": changes.count if changes else 0}
        if planned.action == "refuse":
            return {}
        agreement = self._decision(planned.tag.name).agreement
        accepts_labels = self.options.accept_labels or bool(self._changed_settings(planned) & DEFINITION)
        if accepts_labels:
            agreement = 1.0
        elif changes:
            agreement = changes.agreement_since_accepted(agreement, self.options.allow_shrink)
        return {"why": ", and ".join(reasons), "agreement": agreement, "accepts_labels": accepts_labels}

    def _reasons(self, planned: PlannedTag, changes: LabelChanges | None) -> list[str]:
        """Why the tag is trained. There are none if it is kept."""
        decision = self._decision(planned.tag.name)
        if self.release is None or not (decision.head or decision.held):
            return ["it has no head yet"]
        if self.release.state.base.key != self.base.key:
            return ["the base changed"]
        if decision.decided is None:
            return ["it is no longer pinned" if decision.pinned else "its last training was not complete"]
        reasons = planned.inputs.changes_since(decision.decided)
        settings = self._changed_settings(planned)
        other_images = planned.inputs.images != decision.decided.images
        chosen_otherwise = other_images and bool(settings & IMAGE_SETTINGS)
        # A new trainer has new default recipes, which are no change of the user's.
        other_settings = planned.inputs.settings != decision.decided.settings
        if chosen_otherwise or (other_settings and (settings or planned.inputs.trainer == decision.decided.trainer)):
            reasons.append("its settings changed" + (f" ({', '.join(sorted(settings))})" if settings else ""))
        if other_images and not chosen_otherwise:
            always = self.options.retrain or decision.curated != planned.curated
            if changes is None:
                reasons.append("its images changed")
            elif (
                always
                or changes.call_for_training(planned.tag.retrain_after, decision.restored)
                or (reasons and changes.count)
            ):
                reasons.append(str(changes))
        if not reasons and planned.inputs.absent_labels != decision.decided.absent_labels:
            reasons.append('its answers, its audit or a source\'s "complete" changed')
        was_read = changes is not None and decision.head == decision.decided.key
        if not reasons and decision.head and not was_read and self.release.checkpoint(planned.tag.name) is None:
            return ["its published checkpoint is lost"]
        if not reasons and decision.held and not planned.tag.gate:
            return ["its gate is off now"]
        if not reasons and decision.held and self.options.accept_labels:
            return ["its labels are accepted now"]
        return reasons
