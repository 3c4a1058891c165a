"""Take our tags out of the captions again. This needs no release and no base."""

import logging
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from jtp_dist.errors import InputError
from jtp_dist.inference.captions.ledger import BATCH, CaptionChange, Changed, Ledger, TagCounts, count_tags
from jtp_dist.inference.captions.libraries import open_ledger
from jtp_dist.inference.captions.locator import Refused, read_caption
from jtp_dist.library.tag_labels import resolve_names
from jtp_dist.library.written.finder import dangling
from jtp_dist.library.written.record import WrittenCaption
from jtp_dist.library.written.text import withdraw
from jtp_dist.manifest.chosen_tags import choose_names
from jtp_dist.manifest.settings import Manifest
from jtp_dist.runtime import stop, terminal
from jtp_dist.sources.labels import normalise
from jtp_dist.storage.documents import FrozenModel
from jtp_dist.workspace.report import BadImage

log = logging.getLogger(__name__)


class CaptionsUnwritten(FrozenModel):
    dry_run: bool
    changed: int = 0
    deleted: int = 0  # The captions that we had created.
    tags_withdrawn: int
    withdrawn: TagCounts
    refused: list[BadImage]  # The captions that were left alone.


def unwrite(
    manifest: Manifest, paths: Sequence[Path], tags: Sequence[str], release: int | None, dry_run: bool, changed: Changed
) -> CaptionsUnwritten:
    if missing := [path for path in paths if not path.exists()]:
        raise InputError(f"{missing[0]} does not exist. Give images, or folders of them.")
    accepted = {normalise(name) for value in tags for name in (value, *value.split(","))}
    counts = Counter[str]()
    withdrawn = Counter[tuple[str, int]]()
    refused: list[BadImage] = []

    def refuse(caption: Path, reason: object) -> None:
        refused.append(BadImage(path=str(caption), reason=str(reason)))
        log.info("%s", terminal.printable(f"left alone: {reason}"))

    with open_ledger(manifest, paths, None, dry_run, accepted) as ledger:
        ledger.settle()
        for folder, matches in zip(ledger.folders, ledger.matches, strict=True):
            for record, path, written in dangling(ledger.finder, folder, matches):
                ledger.put(path, WrittenCaption(written.image, {}, {}), elsewhere=record)
        ledger.save()
        entries = ledger.under(paths)
        labels = _chosen_labels(manifest, ledger, list(entries.values()), tags)
        captions = [caption for caption, written in entries.items() if written.tags]
        for start in range(0, len(captions), BATCH):
            stop.check()
            batch = []
            for caption in captions[start : start + BATCH]:
                try:
                    if change := _change(ledger, caption, labels, release):
                        batch.append(change)
                except Refused as reason:
                    refuse(caption, reason)
            for change, refusal in zip(batch, ledger.commit(batch), strict=True):
                if refusal:
                    refuse(change.caption, refusal)
                    continue
                counts["deleted" if change.after is None else "changed"] += 1
                withdrawn.update((label, tag.release) for label, tag in change.withdrawn.items())
                changed(change.caption, [], list(change.withdrawn))
        ledger.save()
    return CaptionsUnwritten(
        dry_run=dry_run,
        tags_withdrawn=withdrawn.total(),
        withdrawn=count_tags(withdrawn.elements()),
        refused=refused,
        **counts,
    )


def _chosen_labels(manifest: Manifest, ledger: Ledger, entries: list[WrittenCaption], asked: Sequence[str]) -> set[str]:
    """The recorded labels that `--tags` names, by any alias or former name. A tag need not be in the manifest."""
    resolve = resolve_names(manifest.tags, ledger.relations)
    recorded = {label for written in entries for label in (*written.tags, *written.removed)}
    known = [*(tag.name for tag in manifest.tags), *sorted(recorded)]
    chosen = {resolve(normalise(name)) for name in choose_names(asked, known)}
    return {label for label in recorded if resolve(label) in chosen}


def _change(ledger: Ledger, caption: Path, labels: set[str], release: int | None) -> CaptionChange | None:
    before = read_caption(caption)
    encoding = ledger.encoding_of(caption)
    if not (written := ledger.entry(caption, before, encoding)):
        return None
    leaving = [label for label, tag in written.tags.items() if label in labels and release in (None, tag.release)]
    after, kept = withdraw(written, before, leaving, encoding)
    withdrawn = {label: tag for label, tag in written.tags.items() if label not in kept.tags}
    return CaptionChange(caption, caption, before, after, kept, [], withdrawn) if withdrawn else None
