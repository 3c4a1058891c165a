"""Publish an earlier release's heads again. They stay until their tags' inputs change."""

from collections.abc import Sequence

from jtp_dist.errors import InputError
from jtp_dist.manifest.chosen_tags import choose_names
from jtp_dist.manifest.settings import Manifest
from jtp_dist.release.publish import ReleaseDraft, publish
from jtp_dist.workspace.checkpoints import Checkpoint
from jtp_dist.workspace.paths import Workspace
from jtp_dist.workspace.releases import Decision, StoredRelease
from jtp_dist.workspace.report import Report, TagReport


def rollback(manifest: Manifest, to: int | None = None, tags: Sequence[str] = ()) -> Report:
    """Publish release `to`'s heads as a new release. The default is the last release with different heads."""
    workspace = Workspace.of(manifest)
    StoredRelease.require(workspace)
    with workspace.locked():
        current = StoredRelease.require(workspace)
        state = current.state
        names = choose_names(tags, list(current.state.listed))
        target = last_different(current, names) if to is None else StoredRelease.open(workspace, to)
        if target is None:
            known = ", ".join(map(str, workspace.releases()[-10:]))
            cause = "no earlier release has different heads" if to is None else f"there is no intact release {to}"
            raise InputError(f"cannot roll back: {cause}. The newest releases in {workspace.root} are {known}.")
        old = _heads_to_restore(current, target, names, strict=bool(tags))
        sequence = workspace.next_sequence(state.last_sequence)
        decisions = dict(state.tags)
        reports = {name: TagReport(status="unchanged") for name in state.heads}
        for name in old:
            now = decisions.get(name, Decision(sequence=0))
            head = target.state.heads[name]
            decisions[name] = now.model_copy(update={"sequence": sequence, "head": head, "held": False})
            if now.head != head:
                reports[name] = TagReport(status="promoted", why=f"rolled back to release {target.number}")
        heads = current.checkpoints() | old
        draft = ReleaseDraft(
            state=state.model_copy(update={"tags": decisions}),
            heads={name: heads[name] for name in state.listed if name in heads},
            report=Report(tags={name: reports[name] for name in state.listed if name in heads}),
            paths=target.paths | current.paths,
            thumbnails=manifest.report.thumbnails,
        )
        return publish(workspace, draft, [current, target])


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
) -> dict[str, Checkpoint]:
    if target.state.base.key != current.state.base.key:
        raise InputError(
            f'release {target.number} is for another base, "{target.state.base.title}". '
            "Set that base in the manifest and run it: its heads are reused, unless they were pruned."
        )
    heads = {}
    for name in names:
        if head := target.checkpoint(name):
            heads[name] = head
        elif strict or name in target.state.heads:
            raise InputError(f'release {target.number} has no intact head for "{name}". Choose another with --to.')
    return heads
