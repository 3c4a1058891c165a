"""The merged base in each form that an app takes, with the files that list its tags."""

import itertools
import json
import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from jtp_dist.errors import InputError
from jtp_dist.inference.export.apps import Kind
from jtp_dist.inference.export.move import APP_THRESHOLD, Move, Moved
from jtp_dist.inference.published import ServedHeads
from jtp_dist.model.built_in import (
    CATEGORIES,
    TAGS_COLUMNS,
    VALIDATION_COLUMNS,
    BuiltInTags,
    TagFacts,
    with_thresholds,
)
from jtp_dist.model.extension import provenance
from jtp_dist.model.merge import merged_arrays, write_merged
from jtp_dist.release.calibration import NEVER, calibration_row
from jtp_dist.stages.checks import check_implications
from jtp_dist.storage import spreadsheet

log = logging.getLogger(__name__)

MOVES_KEY = "jtp_dist.heads.moves"


@dataclass(frozen=True)
class ExportedHead:
    head: np.ndarray
    table: np.ndarray
    threshold: float
    cti: float
    moved: Moved


def require_onnx() -> None:
    if not all(map(find_spec, ("onnx", "onnxruntime"))):
        raise InputError("ONNX needs the extra jtp-dist[onnx]. In a clone, install it with: pip install '.[onnx]'")


def calibration_file(rows: Mapping[str, Sequence[str]]) -> bytes:
    return spreadsheet.dumps([("tag", "threshold", "cti"), *rows.values()], for_people=False)


@dataclass(frozen=True, kw_only=True)
class Merged:
    published: ServedHeads
    ours: Mapping[str, ExportedHead]
    tags: Mapping[str, TagFacts]  # From `merged_tags`.
    base_rows: Mapping[str, Sequence[str]]  # Of the calibration file, for the base's own tags.
    name: str
    device: str

    def write(self, kind: Kind, path: Path) -> None:
        match kind:
            case "merged":
                self._write_base(path)
            case "onnx" | "square_onnx":
                self._write_onnx(path, square=kind == "square_onnx")
            case "calibration":
                rows = {tag: calibration_row(tag, own.moved.threshold, own.cti) for tag, own in self.ours.items()}
                path.write_bytes(calibration_file({**self.base_rows, **rows}))
            case "info":
                path.write_text(json.dumps(self._info(), indent=2) + "\n", encoding="utf-8")
            case _:
                path.write_bytes(spreadsheet.dumps(self._rows(kind), for_people=False))

    def _write_base(self, path: Path) -> None:
        from jtp_dist.inference.export.refit import moved_heads

        heads = moved_heads(self.published, self._moves(), self.device)
        write_merged(self.published.base, heads, self.tags, self._metadata(), path)

    def _write_onnx(self, path: Path, square: bool) -> None:
        from jtp_dist.inference.export.onnx.model import write_onnx

        base = self.published.base
        arrays = merged_arrays(base, {tag: own.head for tag, own in self.ours.items()}, self.tags)
        by_tag = self._moves()
        moves = [by_tag.get(tag, Move()) for tag in self.tags]
        preprocessing = self.published.base_id.preprocessing(self.published.max_seqlen)
        metadata = self._metadata() | {
            "modelspec.title": base.title,
            "classifier.labels": "\n".join(self.tags),
            "classifier.background": base.background,
            "classifier.resize": base.resize,
        }
        write_onnx(base, arrays, moves, preprocessing, square, metadata, path)

    def _moves(self) -> dict[str, Move]:
        return {tag: own.moved.move for tag, own in self.ours.items()}

    def _metadata(self) -> dict[str, str]:
        published = self.published
        extra = provenance(dict(published.manifest.about), published.max_seqlen, published.base_id.sha256)
        # The base keeps its own title, author and licence.
        ours = {key.replace("modelspec.", "jtp_dist.heads."): value for key, value in extra.items()}
        return ours | {"jtp_dist.heads.tags": " ".join(self.ours), MOVES_KEY: json.dumps(self._moves())}

    def _rows(self, kind: Kind) -> Iterable[Sequence[object]]:
        tags = self.tags.items()
        match kind:
            case "tags":
                return [TAGS_COLUMNS, *((tag, _number(facts), " ".join(facts.implies)) for tag, facts in tags)]
            case "val":
                cells = (
                    (tag, f"{threshold:.4f}", *map(int, counts))
                    for tag, facts in tags
                    for threshold, *counts in np.asarray(facts.table).tolist()
                )
                return itertools.chain([VALIDATION_COLUMNS], cells)
            case "wd_labels":
                return [("name", "category"), *((tag, _number(facts)) for tag, facts in tags)]
            case _:
                return [
                    ("name", "category", "threshold"),
                    *((tag, facts.category, f"{self._threshold(tag):.4f}") for tag, facts in tags),
                ]

    def _threshold(self, tag: str) -> float:
        """That of `predict`."""
        if tag in self.ours:
            return self.ours[tag].threshold
        chosen = self.tags[tag].calibrated()
        return chosen[0] if chosen else NEVER

    def _info(self) -> dict[str, object]:
        """What the Hydrus taggers read. Their defaults for the pixels are the WD taggers'."""
        return {
            "modelname": self.name,
            "source": self.published.base.title,
            "modelfile": "model.onnx",
            "tagsfile": "model-labels.csv",
            "ratingsflag": 0,
            "numberofratings": 0,
            "score_activation": "none",
            "default_threshold": APP_THRESHOLD,
        }


def merged_tags(published: ServedHeads, built_in: BuiltInTags, ours: Mapping[str, ExportedHead]) -> dict[str, TagFacts]:
    """A replaced tag gets our table. It keeps the base's implications, and its category unless we name another."""
    tags = dict(built_in.tags)
    implied = {}
    for tag, own in ours.items():
        old = tags.get(tag, TagFacts())
        listed = published.release.state.listed[tag]
        implied[tag] = [other for other in listed.implies if other in built_in.tags or other in ours]
        for other in sorted(set(listed.implies).difference(implied[tag])):
            log.warning("%s implies %s, which the merged base lacks, so the implication is left out there", tag, other)
        tags[tag] = replace(
            old,
            category=old.category if listed.category == "general" else listed.category,
            implies=tuple(sorted({*old.implies, *implied[tag]})),
            table=with_thresholds(own.moved.table),
        )
    check_implications(implied, {tag: facts.implies for tag, facts in built_in.tags.items()})
    return tags


def _number(facts: TagFacts) -> int:
    return CATEGORIES.index(facts.category)
