"""Publish an earlier release's heads again. They stay until their tags are next trained."""

import logging
from collections.abc import Sequence
from pathlib import Path

from jtp_dist.errors import InputError
from jtp_dist.manifest.chosen_tags import choose_names
from jtp_dist.manifest.settings import Manifest
from jtp_dist.release.publish import ReleaseDraft, publish
from jtp_dist.storage.documents import Document
from jtp_dist.workspace.paths import Workspace
from jtp_dist.workspace.releases import Decision, StoredRelease
from jtp_dist.workspace.report import Report, TagReport

log = logging.getLogger(__name__)


class _Underway(Document):
    """A rollback that has not ended yet. If it was killed after it published, repeating it must not undo it."""

    sequence: int
    to: int | None
    tags: list[str]


def rollback(manifest: Manifest, to: int | None = None, tags: Sequence[str] = ()) -> Report:
    """Publish release `to`'s heads as a new release. The default is the last release with different heads."""
    workspace = Workspace.of(manifest)
    StoredRelease.require(workspace)
    with workspace.locked():
        current = StoredRelease.require(workspace)
        names = _unpinned(choose_names(tags, list(current.state.listed)), current, strict=bool(tags))
        killed = _Underway.read_if_intact(workspace.rollback)
        restored = {decision.sequence for decision in current.state.tags.values()}
        if killed and killed.sequence in restored and (killed.to, killed.tags) == (to, names):
            log.warning("this rollback was stopped after it had published release %d, which stays", current.number)
            report = current.report()
        else:
            target = last_different(current, names) if to is None else StoredRelease.open(workspace, to)
            if target is None:
                known = ", ".join(map(str, workspace.releases()[-10:]))
                cause = "no earlier release has different heads" if to is None else f"there is no intact release {to}"
                raise InputError(f"cannot roll back: {cause}. The newest releases in {workspace.root} are {known}.")
            heads = _heads_to_restore(current, target, names, strict=bool(tags))
            sequence = workspace.next_sequence(current.state.last_sequence)
            _Underway(sequence=sequence, to=to, tags=names).write(workspace.rollback)
            draft = _draft(current, target, heads, sequence, manifest.report.thumbnails)
            report = publish(workspace, draft, [current, target])
        workspace.rollback.unlink()
        return report


def _unpinned(names: Sequence[str], current: StoredRelease, strict: bool) -> list[str]:
    pinned = {name for name, decision in current.state.tags.items() if decision.pinned}
    if strict and (asked := pinned.intersection(names)):
        raise InputError(f'"{min(asked)}" is pinned. Change its "pin" in the manifest, and run that.')
    return [name for name in names if name not in pinned]


def _draft(
    current: StoredRelease, target: StoredRelease, restored: dict[str, Path], sequence: int, thumbnails: bool
) -> ReleaseDraft:
    state = current.state
    decisions = dict(state.tags)
    reports = {name: TagReport(status="unchanged") for name in state.heads}
    reason = f"rolled back to release {target.number}"
    for name in restored:
        now = decisions.get(name, Decision(sequence=0))
        update: dict[str, object] = {"sequence": sequence}
        if now.head != (head := target.state.heads[name]):
            update |= {
                "head": head,
                "weak": target.state.tags[name].weak,
                "held": False,
                "restored": True,
                "reason": reason,
            }
            reports[name] = TagReport(status="promoted", why=reason)
        decisions[name] = now.model_copy(update=update)
    heads = {name: path for name in state.heads if (path := current.checkpoint_path(name))} | restored
    return ReleaseDraft(
        state=state.model_copy(update={"tags": decisions}),
        heads={name: heads[name] for name in state.listed if name in heads},
        report=Report(tags={name: reports[name] for name in state.listed if name in heads}),
        paths=target.paths | current.paths,
        thumbnails=thumbnails,
    )


def last_different(current: StoredRelease, names: Sequence[str]) -> StoredRelease | None:
    """Find the latest earlier release in which one of these tags had a head that differs from its current head."""
    now = current.state.heads
    for number in reversed([number for number in current.workspace.releases() if number < current.number]):
        release = StoredRelease.open(current.workspace, number)
        then = release.state.heads if release else {}
        if any(name in then and then[name] != now.get(name) for name in names):
            return release
    return None


def _heads_to_restore(
    current: StoredRelease, target: StoredRelease, names: Sequence[str], strict: bool
) -> dict[str, Path]:
    if target.state.base.key != current.state.base.key:
        raise InputError(
            f'release {target.number} is for another base, "{target.state.base.title}". '
            "Set that base in the manifest and run it: its heads are reused, unless they were pruned."
        )
    heads = {}
    for name in names:
        if head := target.checkpoint_path(name):
            heads[name] = head
        elif strict or name in target.state.heads:
            raise InputError(f'release {target.number} has no intact head for "{name}". Choose another with --to.')
    return heads
