"""Serve again exactly what an earlier release served, or refuse. Its heads stay until their tags are next trained."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jtp_dist.errors import InputError
from jtp_dist.maintenance.unpublished import warn_of_unpublished
from jtp_dist.manifest.chosen_tags import choose_names
from jtp_dist.manifest.settings import Manifest
from jtp_dist.release.publish import ReleaseDraft, publish
from jtp_dist.storage.documents import Document
from jtp_dist.workspace.paths import Workspace
from jtp_dist.workspace.releases import Decision, ReleaseState, StoredRelease
from jtp_dist.workspace.report import Report, TagReport

log = logging.getLogger(__name__)

# Today's labels are compared with the last training, so these fields of a decision outlast a rollback.
_OF_THE_LAST_TRAINING = ("decided", "trained_with", "curated", "agreement", "waiting", "warnings")


class _Underway(Document):
    """A rollback that has not ended yet. If it was killed after it published, repeating it must not undo it."""

    sequence: int
    to: int | None
    tags: list[str]


def rollback(manifest: Manifest, to: int | None = None, tags: Sequence[str] = ()) -> Report:
    """Publish what release `to` served, for these tags or as a whole. The default is the last one that differs."""
    workspace = Workspace.of(manifest)
    StoredRelease.require(workspace)
    with workspace.locked():
        current = StoredRelease.require(workspace)
        names = choose_names(tags, list(dict.fromkeys([*current.state.listed, *current.state.former]))) if tags else []
        killed = _Underway.read_if_intact(workspace.rollback)
        if killed and (killed.sequence, killed.to, killed.tags) == (current.state.last_sequence, to, names):
            log.warning("this rollback was stopped after it had published release %d, which stays", current.number)
            report = current.report()
        else:
            target = _target(current, to, names)
            _check(current, target, names)
            heads = _checkpoints(current, target, names)
            sequence = workspace.next_sequence(current.state.last_sequence)
            _Underway(sequence=sequence, to=to, tags=names).write(workspace.rollback)
            state = _state(current.state, target, names, sequence)
            draft = ReleaseDraft(
                state=state,
                heads={name: heads[name] for name in state.listed if name in heads},
                report=_report(state, current.state),
                paths=target.paths | current.paths,
                thumbnails=manifest.report.thumbnails,
            )
            report = publish(workspace, draft, [current, target])
        workspace.rollback.unlink()
        warn_of_unpublished(manifest, StoredRelease.require(workspace))
        return report


def last_different(current: StoredRelease, names: Sequence[str] = ()) -> StoredRelease | None:
    """The last release that was current, and served these tags, or anything, otherwise than `current` does.

    It is None too if a release that is gone may have been that one, since an older one may hold a rejected head.
    """
    workspace = current.workspace
    numbers = workspace.releases()
    now = _serving(current.state, names)
    later = current.state
    while later.previous:
        number = max((number for number in numbers if number <= later.previous), default=0)
        earlier = StoredRelease.open(workspace, number)
        if earlier is None and number >= later.changed_in:  # It served what the later one does.
            numbers.remove(number)
            continue
        # Pruning keeps the target of a whole rollback, but not each tag's.
        if earlier is None or (names and number < min(later.previous, later.changed_in - 1)):
            return None
        if _serving(earlier.state, names) != now:
            return earlier
        later = earlier.state
    return None


def _serving(state: ReleaseState, names: Sequence[str]) -> dict[str, object]:
    """What a client gets for each of these tags, or for all."""
    shared = None if names else (state.base.title, state.about, state.max_seqlen)
    return {
        name: (head, state.listed[name], shared) for name, head in state.served.items() if name in names or not names
    }


def _target(current: StoredRelease, to: int | None, names: Sequence[str]) -> StoredRelease:
    workspace = current.workspace
    if target := last_different(current, names) if to is None else StoredRelease.open(workspace, to):
        return target
    known = ", ".join(map(str, workspace.releases()[-10:]))
    cause = f"there is no intact release {to}"
    if to is None:
        cause = "no earlier release served other heads, or the last one that did is pruned or damaged"
    raise InputError(
        f"cannot roll back: {cause}. Choose one with --to: the newest releases in {workspace.root} are {known}."
    )


def _check(current: StoredRelease, target: StoredRelease, names: Sequence[str]) -> None:
    now, then = current.state, target.state
    if then.base.key != now.base.key:
        raise InputError(
            f'release {target.number} is for another base, "{then.base.title}". '
            "Set that base in the manifest and run it: its heads are reused, unless they were pruned."
        )
    if names and then.max_seqlen != now.max_seqlen:
        raise InputError(
            f"release {target.number} is for a max_seqlen of {then.max_seqlen}, and the other tags' heads are for "
            f"{now.max_seqlen}. Leave out --tags to restore the whole release."
        )
    for name in names:
        if name in now.tags and now.tags[name].pinned:
            raise InputError(f'"{name}" is pinned. Change its "pin" in the manifest, and run that.')
        if name not in then.served:
            raise InputError(f'release {target.number} served no head for "{name}". Choose another with --to.')


def _checkpoints(current: StoredRelease, target: StoredRelease, names: Sequence[str]) -> dict[str, Path]:
    origins = dict.fromkeys(target.state.heads, target)
    if names:
        origins = dict.fromkeys(current.state.heads, current) | dict.fromkeys(names, target)
    paths = {}
    for name, release in origins.items():
        if (path := release.checkpoint_path(name)) is None:
            cure = "Run the manifest first" if release is current else "Choose another with --to"
            raise InputError(f'release {release.number} has no intact head for "{name}". {cure}.')
        paths[name] = path
    return paths


def _state(now: ReleaseState, target: StoredRelease, names: Sequence[str], sequence: int) -> ReleaseState:
    then = target.state
    decisions = {
        name: _restored(name, now, target).model_copy(update={"sequence": sequence})
        for name in names or then.listed
        if name in then.tags or name in now.tags
    }
    if names:
        listed = now.listed | {name: then.listed[name] for name in names}
        by_rule = {name: then.by_rule[name] for name in names if name in then.by_rule} | now.by_rule
        return now.model_copy(update={"tags": now.tags | decisions, "listed": listed, "by_rule": by_rule})
    # The guards on the sources and the corrections, and the width that the cache is kept at, go on from the last plan.
    kept = {field: getattr(now, field) for field in ("sequence", "sources", "correction_rows", "bits")}
    return then.model_copy(update=kept | {"tags": decisions, "rolled_back": sequence})


def _restored(name: str, state: ReleaseState, target: StoredRelease) -> Decision:
    """The tag's decision in `target`, with what later runs need to know of those since."""
    now, then = (own.tags.get(name, Decision(sequence=0)) for own in (state, target.state))
    update: dict[str, Any] = {"failure": now.failure}
    # A tag that returns, or goes back to another resolution or to no head, has no later training that counts.
    if then.head and (now.head or now.held) and state.max_seqlen == target.state.max_seqlen:
        update |= {field: getattr(now, field) for field in _OF_THE_LAST_TRAINING}
    if then.head and now.head == then.head:
        update |= {field: getattr(now, field) for field in ("held", "restored", "pinned", "reason")}
    elif then.head:
        update |= {"held": False, "restored": True, "pinned": None, "reason": f"rolled back to release {target.number}"}
    return then.model_copy(update=update)


def _report(state: ReleaseState, before: ReleaseState) -> Report:
    heads_before = before.heads
    tags = {}
    for name in state.listed:
        decision = state.tags.get(name, Decision(sequence=0))
        if decision.head and decision.head != heads_before.get(name):
            tags[name] = TagReport(status="promoted", why=decision.reason)
        elif decision.is_reported:
            tags[name] = TagReport(status="unchanged")
    return Report(tags=tags)
