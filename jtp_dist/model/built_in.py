"""What the clients know of a base's own tags: their categories, implications and validation tables.

Hydra 3.5 holds all of it in its file. JTP-3 has two CSV files, which lie in the client's `data` folder.
"""

import logging
from array import array
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

import numpy as np

from jtp_dist import metrics
from jtp_dist.errors import InputError
from jtp_dist.model.base import Base, built_in_tags, unwrapped
from jtp_dist.sources.tables.rows import Rows
from jtp_dist.storage import tensorfile

log = logging.getLogger(__name__)

# In the order of their numbers in <name>-tags.csv.
CATEGORIES = ("general", "artist", "contributor", "copyright", "character", "species", "invalid", "meta", "lore")
TAGS_COLUMNS = ("tag", "category", "implications")
VALIDATION_COLUMNS = ("tag", "threshold", "tp", "fp", "tn", "fn")
VALIDATION = "validation"
# The older client's default without a calibration file, which it writes as 0.5 on its scale of -1 to 1.
UNCALIBRATED = 0.75
_PUBLISHED_STEM = "jtp-3-hydra"


@dataclass(frozen=True, kw_only=True)
class TagFacts:
    category: str = "general"
    implies: tuple[str, ...] = ()
    table: np.ndarray | None = None  # [rows, 5]: a threshold, and tp, fp, tn and fn at that threshold.

    def calibrated(self) -> tuple[float, float | None] | None:
        """The clients' threshold with its CTI, or None if they never give the tag."""
        if self.table is None:
            return UNCALIBRATED, None
        row = metrics.best_f1_row(self.table[:, 1:])
        if row is None:
            return None
        threshold, tp, fp, _, fn = self.table[row].tolist()
        return threshold, tp / (tp + fp + fn)


@dataclass(frozen=True)
class BuiltInTags:
    tags: dict[str, TagFacts]  # In the order of the base's rows.
    in_file: bool  # Whether the base's file holds the facts.
    lacking: dict[str, str]  # The names of the CSV files that were not found, by their kind: "tags" or "val".

    @classmethod
    def read(cls, base: Base, folder: Path | None = None) -> "BuiltInTags":
        """`folder` holds the CSV files. Without it they are sought near the base's file, or beside it on the Hub."""
        arrays, metadata = tensorfile.views(np.memmap(base.path, mode="r").data)
        if stored := [array for name, array in arrays.items() if unwrapped(name) == VALIDATION]:
            tables = tensorfile.from_bf16(stored[0]) if stored[0].dtype == np.uint16 else stored[0]
            if tables.shape[::2] != (len(base.labels), 4):
                raise InputError(f"model: the validation tensor of {base.path} does not fit its tags: {tables.shape}.")
            tags = {
                name: TagFacts(category=category, implies=implies, table=with_thresholds(table))
                for (name, category, implies), table in zip(built_in_tags(metadata), tables, strict=True)
            }
            return cls(tags, True, {})

        names = {kind: f"{base.path.stem}-{kind}.csv" for kind in ("tags", "val")}
        found = {kind: _find(base, name, kind, folder) for kind, name in names.items()}
        tags_file, validation_file = found.values()
        described = _read_descriptions(tags_file) if tags_file else {}
        validated = _read_tables(validation_file) if validation_file else {}
        for path, rows in ((tags_file, described), (validation_file, validated)):
            if path and (missing := [name for name in base.labels if name not in rows]):
                raise InputError(
                    f'{path} lacks {len(missing):,} of the tags of "{base.title}", such as "{missing[0]}". '
                    "Give the folder with that base's own file as --base-data."
                )
        tags = {}
        for name in base.labels:
            category, implies = described.get(name, ("general", base.implications.get(name, ())))
            tags[name] = TagFacts(category=category, implies=implies, table=validated.get(name))
        return cls(tags, False, {kind: name for kind, name in names.items() if found[kind] is None})

    def warn_of_lacking(self, consequences: Mapping[str, str]) -> None:
        """`consequences` says, for "tags" and for "val", what happens without that file."""
        for kind, consequence in consequences.items():
            if kind in self.lacking:
                log.warning(
                    "%s was not found, so %s. Give the client's folder as --base-data", self.lacking[kind], consequence
                )


def original_of(path: Path) -> Path:
    """Where `export --for` keeps an app's own file. No app loads a file with this suffix."""
    return path.with_name(f"{path.name}.original")


def with_thresholds(table: np.ndarray) -> np.ndarray:
    """A table [rows, 4] of evenly spaced thresholds, in the form of `TagFacts.table`."""
    return np.column_stack([metrics.thresholds(len(table)), table])


def read_calibration(path: Path) -> dict[str, tuple[float, str]]:
    """Read the older client's calibration file: each tag's threshold, and its CTI as it is written."""
    rows = Rows(path, {name: (name,) for name in ("tag", "threshold", "cti")}, [["tag"], ["threshold"]])
    found = {str(tag).strip(): (_threshold(at, rows), str(cti).strip()) for tag, at, cti in rows if tag}
    if not found:
        raise InputError(f"{path} lists no tag, so the older client would give none of the base's. Calibrate again.")
    return found


def _find(base: Base, name: str, kind: str, folder: Path | None) -> Path | None:
    places = [folder, folder / "data"] if folder else [base.path.parent, base.path.parent.parent / "data"]
    # The user's copy of the base may have another name than the one that the client's files go by.
    names = dict.fromkeys([name, f"{_PUBLISHED_STEM}-{kind}.csv"] if folder else [name])
    if found := next((place / own for own in names for place in places if (place / own).is_file()), None):
        return original_of(found) if original_of(found).is_file() else found
    if folder:
        raise InputError(
            f"--base-data: {folder} has no {' or '.join(names)}. Give the client's folder, or its data folder."
        )
    if base.address is None:
        return None
    from jtp_dist.model.hub import HubFile

    file = HubFile.parse(base.address)
    try:
        return replace(
            file, revision=base.commit, name=str(PurePosixPath(file.name).parent.parent / "data" / name)
        ).download()
    except InputError as error:
        log.warning("%s", str(error).partition(". Check")[0].removeprefix("model: "))
        return None


def _read_descriptions(path: Path) -> dict[str, tuple[str, tuple[str, ...]]]:
    rows = Rows(path, {name: (name,) for name in TAGS_COLUMNS}, [[name] for name in TAGS_COLUMNS])
    numbered = {str(number): name for number, name in enumerate(CATEGORIES)}
    described = {}
    for tag, category, implies in ([str(cell).strip() for cell in cells] for cells in rows):
        if tag and category not in numbered:
            raise rows.error(f'the category "{category[:80]}" is not a number from 0 to {len(CATEGORIES) - 1}.')
        if tag:
            described[tag] = numbered[category], tuple(implies.split())
    return described


def _read_tables(path: Path) -> dict[str, np.ndarray]:
    rows = Rows(path, {name: (name,) for name in VALIDATION_COLUMNS}, [[name] for name in VALIDATION_COLUMNS])
    numbers = defaultdict[str, array](lambda: array("d"))
    for tag, threshold, *counts in rows:
        if tag:
            try:
                numbers[str(tag).strip()].extend([_threshold(threshold, rows), *map(_count, counts)])
            except ValueError:
                raise rows.error("tp, fp, tn and fn must be whole numbers.") from None
    tables = {tag: np.array(own).reshape(-1, 5) for tag, own in numbers.items()}
    return {tag: table[table[:, 0].argsort(kind="stable")] for tag, table in tables.items()}


def _count(cell: str) -> int:
    """Tools that keep a table as floats write 5.0. Any other fraction may be a thousands separator."""
    return int(str(cell).removesuffix(".0"))


def _threshold(cell: str, rows: Rows) -> float:
    try:
        if 0 <= float(cell) <= 1:
            return float(cell)
    except ValueError:
        pass
    raise rows.error(f'the threshold "{str(cell)[:80]}" is not a number from 0 to 1, written like 0.45.')
