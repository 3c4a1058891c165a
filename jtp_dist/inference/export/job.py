"""The steps of an export: the extensions, the calibration file, the merged base and the model card."""

import graphlib
import itertools
import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from jtp_dist.errors import InputError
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
from jtp_dist.model.extension import Extension, provenance
from jtp_dist.model.merge import write_merged
from jtp_dist.runtime import stop
from jtp_dist.storage import spreadsheet
from jtp_dist.storage.documents import FrozenModel
from jtp_dist.workspace.paths import Workspace
from jtp_dist.workspace.releases import extension_name

log = logging.getLogger(__name__)

CalibrationRows = dict[str, tuple[float, str]]  # By tag: the threshold as it is written, and the CTI.


@dataclass(frozen=True, kw_only=True)
class ExportOptions:
    name: str  # Of the merged base's files.
    tags: tuple[str, ...] = ()
    release: int | None = None
    merged: bool = False
    base_data: Path | None = None
    calibration: Path | None = None  # The older client's own file.


class Export(FrozenModel):
    release: int
    folder: Path
    tags: list[str]
    merged: Path | None
    card: Path
    files: list[str]


def export(manifest: Manifest, out: Path, options: ExportOptions) -> Export:
    check_folder(out, manifest)
    published = ServedHeads.open(manifest, options.tags, open_release(Workspace.of(manifest), options.release))
    base = published.base
    state = published.release.state
    built_in = BuiltInTags.read(base, options.base_data)
    base_rows = read_calibration(options.calibration) if options.calibration else _calibration_rows(built_in)
    _warn_of_lacking(built_in, options)

    extensions = {}
    our_rows: CalibrationRows = {}
    for tag in published.tags:
        stop.check()
        checkpoint = published.checkpoint(tag)
        calibration = published.calibration(checkpoint)
        listed = state.listed[tag]
        extensions[tag] = Extension(
            tag=tag,
            category=listed.category,
            implies=listed.implies,
            head=checkpoint.head,
            validation=calibration.table,
        )
        tp, fp, _, fn = calibration.sample.table_at(np.array([calibration.threshold]))[0]
        our_rows[tag] = _row(calibration.threshold, tp / (tp + fp + fn))
    merged_tags = _merged_tags(built_in, extensions) if options.merged else {}
    base_sha256 = published.base_id.sha256
    extra = provenance(dict(manifest.about), state.max_seqlen, base_sha256)
    # A tag that has no file for the oldest client is served there by the base's own head.
    oldest = min(base.architecture.extension_outputs)
    served_rows = {tag: row for tag, row in our_rows.items() if oldest in state.extension_versions(tag)}

    def contents() -> Iterator[tuple[str, bytes]]:
        for tag, extension in extensions.items():
            for version in state.extension_versions(tag):
                content = extension.dumps(version, base.architecture, base.title, base.sizes.attention_heads, extra)
                yield extension_name(tag, version), content
        yield "calibration.csv", _calibration_file(base_rows | served_rows)
        if options.merged and not built_in.in_file:
            yield f"{options.name}-calibration.csv", _calibration_file(base_rows | our_rows)
            if "tags" not in built_in.lacking:
                yield f"{options.name}-tags.csv", _tags_file(merged_tags)
            if "val" not in built_in.lacking:
                yield f"{options.name}-val.csv", _validation_file(merged_tags)

    merged_name = f"{options.name}.safetensors"
    with updating(out, published.release.number) as update:
        for name, content in contents():
            update.draft(name).write_bytes(content)
        if options.merged:
            heads = {tag: extension.head for tag, extension in extensions.items()}
            # The base keeps its own title, author and licence.
            ours = {key.replace("modelspec.", "jtp_dist.heads."): value for key, value in extra.items()}
            ours["jtp_dist.heads.tags"] = " ".join(heads)
            write_merged(base, heads, merged_tags, ours, update.draft(merged_name))
        card_name = "README.md" if update.may_replace("README.md") else "MODEL_CARD.md"
        if card_name != "README.md":
            log.warning(
                "%s is not as export wrote it, so it stays, and the model card is %s", out / "README.md", card_name
            )
        text = card.render(published, options.name, update.names)
        update.draft(card_name).write_text(text, encoding="utf-8")
    return Export(
        release=published.release.number,
        folder=out,
        tags=published.tags,
        merged=out / merged_name if options.merged else None,
        card=out / card_name,
        files=sorted(update.names),
    )


def _warn_of_lacking(built_in: BuiltInTags, options: ExportOptions) -> None:
    losses = {kind: [f"{options.name}-{kind}.csv is not written"] if options.merged else [] for kind in ("tags", "val")}
    if not options.calibration:
        losses["val"].append(f"calibration.csv gives the base's own tags a threshold of {UNCALIBRATED}")
    built_in.warn_of_lacking({kind: ", and ".join(lost) for kind, lost in losses.items() if lost})


def _merged_tags(built_in: BuiltInTags, extensions: Mapping[str, Extension]) -> dict[str, TagFacts]:
    """A replaced tag gets our table. It keeps the base's implications, and its category unless we name another."""
    tags = dict(built_in.tags)
    for tag, extension in extensions.items():
        old = tags.get(tag, TagFacts())
        known = [other for other in extension.implies if other in built_in.tags or other in extensions]
        for other in sorted(set(extension.implies).difference(known)):
            log.warning("%s implies %s, which the merged base lacks, so the implication is left out there", tag, other)
        tags[tag] = replace(
            old,
            category=old.category if extension.category == "general" else extension.category,
            implies=tuple(sorted({*old.implies, *known})),
            table=with_thresholds(extension.validation),
        )
    try:
        graphlib.TopologicalSorter({tag: facts.implies for tag, facts in tags.items()}).prepare()
    except graphlib.CycleError as error:
        cycle = " implies ".join(reversed(error.args[1]))
        raise InputError(
            f'with the base\'s own implications, {cycle}, which crashes the clients. Change "implies".'
        ) from None
    return tags


def _row(threshold: float, cti: float | None) -> tuple[float, str]:
    """The older client's files have each threshold just under the chosen one."""
    return max(threshold - 0.0001, 0), "" if cti is None else f"{cti:.4f}"


def _calibration_rows(built_in: BuiltInTags) -> CalibrationRows:
    return {tag: _row(*chosen) for tag, facts in built_in.tags.items() if (chosen := facts.calibrated())}


def _calibration_file(rows: CalibrationRows) -> bytes:
    cells = ((tag, f"{threshold:.4f}", cti) for tag, (threshold, cti) in rows.items())
    return spreadsheet.dumps([("tag", "threshold", "cti"), *cells], for_people=False)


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
