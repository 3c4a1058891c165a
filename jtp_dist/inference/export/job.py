"""The steps of an export: the extensions, the calibration file, the merged base and the model card."""

import itertools
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from jtp_dist.inference.export import card
from jtp_dist.inference.export.folder import check_folder, updating
from jtp_dist.inference.published import ServedHeads, open_release
from jtp_dist.manifest.settings import Manifest
from jtp_dist.model.built_in import (
    CATEGORIES,
    TAGS_COLUMNS,
    UNCALIBRATED,
    VALIDATION_COLUMNS,
    BuiltInTags,
    TagFacts,
    read_calibration,
    with_thresholds,
)
from jtp_dist.model.extension import provenance
from jtp_dist.model.merge import write_merged
from jtp_dist.release.calibration import calibration_row
from jtp_dist.release.heads import extension_files
from jtp_dist.runtime import stop
from jtp_dist.stages.checks import check_implications
from jtp_dist.storage import spreadsheet
from jtp_dist.storage.documents import FrozenModel
from jtp_dist.workspace.paths import Workspace
from jtp_dist.workspace.plans import ExportSettings

log = logging.getLogger(__name__)


class Export(FrozenModel):
    release: int
    folder: Path
    tags: list[str]
    merged: Path | None
    card: Path
    files: list[str]


def export(
    manifest: Manifest,
    out: Path,
    *,
    name: str,
    tags: Sequence[str],
    release: int | None,
    merged: bool,
    base_data: Path | None,
    calibration: Path | None,
) -> Export:
    """`name` is that of the merged base's files, and `calibration` the older client's own file."""
    check_folder(out, manifest)
    published = ServedHeads.open(manifest, tags, open_release(Workspace.of(manifest), release))
    # The files describe today's manifest and base file.
    state = published.release.state.model_copy(update={"about": manifest.about, "base": published.base_id})
    built_in = BuiltInTags.read(published.base, base_data)
    base_rows = _base_rows(built_in, calibration)
    _warn_of_lacking(built_in, name if merged else None, calibration)

    heads = {}
    tables = {}
    our_rows = {}
    for tag in published.tags:
        stop.check()
        checkpoint = published.checkpoint(tag)
        calibrated = published.calibration(checkpoint)
        heads[tag] = checkpoint.head
        tables[tag] = calibrated.table
        our_rows[tag] = calibration_row(tag, calibrated.threshold, calibrated.cti)
    merged_tags = _merged_tags(built_in, tables, state.listed) if merged else {}
    # A tag that has no file for the oldest client is served there by the base's own head.
    oldest = min(published.base.architecture.extension_outputs)
    served_rows = {tag: row for tag, row in our_rows.items() if oldest in state.extension_versions(tag)}

    merged_name = f"{name}.safetensors"
    with updating(out, published.release.number) as update:
        for tag in published.tags:
            for file, content in extension_files(tag, heads[tag], tables[tag], state):
                update.draft(file).write_bytes(content)
        update.draft("calibration.csv").write_bytes(_calibration_file(base_rows | served_rows))
        if merged and not built_in.in_file:
            update.draft(f"{name}-calibration.csv").write_bytes(_calibration_file(base_rows | our_rows))
            for kind, content_of in (("tags", _tags_file), ("val", _validation_file)):
                if kind not in built_in.lacking:
                    update.draft(f"{name}-{kind}.csv").write_bytes(content_of(merged_tags))
        if merged:
            extra = provenance(dict(state.about), state.max_seqlen, state.base.sha256)
            # The base keeps its own title, author and licence.
            ours = {key.replace("modelspec.", "jtp_dist.heads."): value for key, value in extra.items()}
            ours["jtp_dist.heads.tags"] = " ".join(heads)
            write_merged(published.base, heads, merged_tags, ours, update.draft(merged_name))
        card_name = "README.md" if update.may_replace("README.md") else "MODEL_CARD.md"
        if card_name != "README.md":
            log.warning(
                "%s is not as export wrote it, so it stays, and the model card is %s", out / "README.md", card_name
            )
        text = card.render(published, name, update.names)
        update.draft(card_name).write_text(text, encoding="utf-8")
    return Export(
        release=published.release.number,
        folder=out,
        tags=published.tags,
        merged=out / merged_name if merged else None,
        card=out / card_name,
        files=sorted(update.names),
    )


def _warn_of_lacking(built_in: BuiltInTags, merged_name: str | None, calibration: Path | None) -> None:
    losses = {kind: [f"{merged_name}-{kind}.csv is not written"] if merged_name else [] for kind in ("tags", "val")}
    if not calibration:
        losses["val"].append(f"calibration.csv gives the base's own tags a threshold of {UNCALIBRATED}")
    built_in.warn_of_lacking({kind: ", and ".join(lost) for kind, lost in losses.items() if lost})


def _merged_tags(
    built_in: BuiltInTags, tables: Mapping[str, np.ndarray], listed: Mapping[str, ExportSettings]
) -> dict[str, TagFacts]:
    """A replaced tag gets our table. It keeps the base's implications, and its category unless we name another."""
    tags = dict(built_in.tags)
    implied = {}
    for tag, table in tables.items():
        old = tags.get(tag, TagFacts())
        ours = listed[tag]
        implied[tag] = [other for other in ours.implies if other in built_in.tags or other in tables]
        for other in sorted(set(ours.implies).difference(implied[tag])):
            log.warning("%s implies %s, which the merged base lacks, so the implication is left out there", tag, other)
        tags[tag] = replace(
            old,
            category=old.category if ours.category == "general" else ours.category,
            implies=tuple(sorted({*old.implies, *implied[tag]})),
            table=with_thresholds(table),
        )
    check_implications(implied, {tag: facts.implies for tag, facts in built_in.tags.items()})
    return tags


def _base_rows(built_in: BuiltInTags, calibration: Path | None) -> dict[str, Sequence[str]]:
    """The rows of calibration.csv for the base's own tags."""
    if calibration:
        return {tag: (tag, f"{threshold:.4f}", cti) for tag, (threshold, cti) in read_calibration(calibration).items()}
    return {
        tag: calibration_row(tag, *chosen) for tag, facts in built_in.tags.items() if (chosen := facts.calibrated())
    }


def _calibration_file(rows: Mapping[str, Sequence[str]]) -> bytes:
    return spreadsheet.dumps([("tag", "threshold", "cti"), *rows.values()], for_people=False)


def _tags_file(tags: Mapping[str, TagFacts]) -> bytes:
    cells = ((tag, CATEGORIES.index(facts.category), " ".join(facts.implies)) for tag, facts in tags.items())
    return spreadsheet.dumps([TAGS_COLUMNS, *cells], for_people=False)


def _validation_file(tags: Mapping[str, TagFacts]) -> bytes:
    cells = (
        (tag, f"{threshold:.4f}", *map(int, counts))
        for tag, facts in tags.items()
        for threshold, *counts in np.asarray(facts.table).tolist()
    )
    return spreadsheet.dumps(itertools.chain([VALIDATION_COLUMNS], cells), for_people=False)
