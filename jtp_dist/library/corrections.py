"""The table of corrections: a person's answers on single images, which override every source.

People also edit the table in a spreadsheet and keep it in git. So rows are only ever added, and the last row wins.
"""

import csv
import io
import os
import re
import shutil
from collections.abc import Callable, Collection, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from jtp_dist.errors import InputError
from jtp_dist.library.image_table import hex_hashes
from jtp_dist.sources.labels import normalise
from jtp_dist.sources.tables.rows import Rows
from jtp_dist.storage import decoding, files, spreadsheet

# "skip" leaves the image out of the tag. "undo" withdraws the earlier rows, so that the sources decide again.
Answer = Literal["1", "0", "skip", "undo"]

_COLUMNS = {
    "tag": ("tag",),
    "path": ("path", "file_path", "image_path", "file_name", "file"),
    "label": ("label", "answer"),
    "image": ("image", "hash"),
}
_ANSWERS: dict[str, Answer] = {
    **dict.fromkeys(("1", "1.0", "1.00", "1,0", "1,00", "yes", "y", "true", "t"), "1"),
    **dict.fromkeys(("0", "0.0", "0.00", "0,0", "0,00", "no", "n", "false", "f"), "0"),
    "skip": "skip",
    "undo": "undo",
}
_HASH = re.compile("[0-9a-f]{32}")
_MERGE_MARK = re.compile("<{7}|={7}$|>{7}")
_MOST_BYTES = 2**30
_LOCK_SECONDS = 30


class Correction(NamedTuple):
    tag: str
    path: str  # Relative to the table's folder, or absolute.
    label: Answer
    image: str  # The image's hash, or "" if the row has none.
    line: int = 0


@dataclass
class Answers:
    """What the table says of a library."""

    # By tag and then image hash, in the order of their last rows. No value is "undo".
    by_tag: dict[str, dict[str, Answer]] = field(default_factory=dict)
    gone: list[Correction] = field(default_factory=list)  # Rows in force whose image is not in the library.
    warnings: list[str] = field(default_factory=list)


class PathIndex:
    """Finds an image by its path. Each source is a root, the paths within it, and their hashes as uint8 [paths, 16]."""

    def __init__(self, sources: Iterable[tuple[Path, Iterable[str], np.ndarray]]) -> None:
        # Most runs never ask for a path, so until then a source's paths are kept as one string.
        self._sources = [(root, root.resolve(), "\0".join(paths), hashes) for root, paths, hashes in sources]

    def __call__(self, path: Path) -> str | None:
        for source, (root, real_root, *_) in enumerate(self._sources):
            for folder, file in ((root, path), (real_root, path), (real_root, path.parent.resolve() / path.name)):
                if file.is_relative_to(folder):
                    name = file.relative_to(folder).as_posix()
                    if found := self._exact[source].get(name) or self._respelt[source].get(_spelling(name)):
                        return found
        return None

    @cached_property
    def _exact(self) -> list[dict[str, str]]:
        return [dict(zip(paths.split("\0"), hex_hashes(hashes), strict=False)) for *_, paths, hashes in self._sources]

    @cached_property
    def _respelt(self) -> list[dict[str, str | None]]:
        """The hashes by a path's spelling on any system. None marks a spelling that two different images share."""
        indexes: list[dict[str, str | None]] = [{} for _ in self._sources]
        for index, exact in zip(indexes, self._exact, strict=True):
            for name, image in exact.items():
                spelling = _spelling(name)
                index[spelling] = image if index.get(spelling, image) == image else None
        return indexes


def _spelling(name: str) -> str:
    return decoding.fold(decoding.name_as_text(name))


@dataclass(frozen=True)
class Corrections:
    """The rows of a table, in the file's order."""

    path: Path
    rows: list[Correction]
    warnings: list[str]

    @classmethod
    def read(cls, path: Path) -> "Corrections":
        """A table that does not exist yet has no rows."""
        return _parse(_open_rows(path)) if _has_content(path) else cls(path, [], [])

    @property
    def images(self) -> set[str]:
        return {row.image for row in self.rows if row.image}

    def following(self, successors: Mapping[str, str]) -> "Corrections":
        """The rows with today's hashes. `successors` has the new hash of each image whose metadata was rewritten."""
        return replace(self, rows=[row._replace(image=successors.get(row.image, row.image)) for row in self.rows])

    def answers(
        self,
        images: Container[str],
        image_at: Callable[[Path], str | None],
        tags: Collection[str],
        canonical: Callable[[str], str] = str,
    ) -> Answers:
        """Match the rows with a library, given its `images` by hash and a way to find them by path.

        A row is for the one of `tags` with its exact name, or else for those with the same label once `canonical` has
        resolved aliases. Any other row is listed under its own spelling.
        """
        by_label: dict[str, list[str]] = {}
        for name in tags:
            by_label.setdefault(canonical(normalise(name)), []).append(name)
        exact = set(tags)
        found = Answers(warnings=list(self.warnings))
        gone: dict[tuple[str, str], Correction] = {}
        for row in self.rows:
            # A hash outranks the path, where another image may lie by now.
            image = row.image or image_at(self.file_of(row))
            for name in [row.tag] if row.tag in exact else by_label.get(canonical(normalise(row.tag)), [row.tag]):
                if image is None or image not in images:
                    gone[name, image or row.path] = row
                    continue
                answers = found.by_tag.setdefault(name, {})
                answers.pop(image, None)
                if row.label != "undo":
                    answers[image] = row.label
        found.by_tag = {name: answers for name, answers in found.by_tag.items() if answers}
        found.gone = [row for row in gone.values() if row.label != "undo"]
        if found.gone:
            found.warnings.append(self._gone_warning(found.gone, image_at))
        return found

    def file_of(self, row: Correction) -> Path:
        return Path(os.path.abspath(self.path.parent / row.path.replace("\\", "/")))

    def _gone_warning(self, gone: Sequence[Correction], image_at: Callable[[Path], str | None]) -> str:
        first = gone[0]
        warning = (
            f"{self.path}: {len(gone):,} {'row names an image' if len(gone) == 1 else 'rows name images'} that no "
            f"source has, such as {first.path or first.image} on line {first.line}. They are kept, and have no effect."
        )
        if first.image and image_at(self.file_of(first)):
            warning += " That file has changed since. Empty the row's image cell if the answer still holds."
        return warning


def correction_for(table: Path, tag: str, file: Path, image: str, label: Answer) -> Correction:
    """The row that gives `label` to the image `file`, whose hash is `image`."""
    path = decoding.name_as_text(os.path.relpath(file, table.parent))
    return Correction(tag, " ".join(path.splitlines()).strip(), label, image)


def append(path: Path, added: Iterable[Correction]) -> Corrections:
    """Add rows in the table's own columns, delimiter and line ends, and return the table once it is on the disk.

    The file is replaced by one rename, and only after its draft has been read back with every earlier row intact.
    """
    added = list(added)
    real = path.resolve()  # A link to the table stays a link.
    with files.locked(real.with_name(f".{real.name}.lock"), str(path), _LOCK_SECONDS):
        while True:
            stored = files.read_bytes(real) if real.exists() else b""
            before, content = _extended(path, stored, added)
            with files.draft(real.parent) as draft:
                draft.write_bytes(content)
                after = _parse(_open_rows(draft)).rows
                if [row[:4] for row in after] != [row[:4] for row in before.rows + added]:
                    raise _cannot_extend(path)
                if stored:
                    shutil.copymode(real, draft)
                files.sync(draft)
                if stored == (files.read_bytes(real) if real.exists() else b""):  # Editors take no lock.
                    files.publish(draft, real)
                    return Corrections(path, after, before.warnings)


def _extended(path: Path, stored: bytes, added: Sequence[Correction]) -> tuple[Corrections, bytes]:
    """The table as it is, and its bytes with the rows added."""
    if not _has_content(path):
        # Without the byte-order mark, Excel would take the file for its local code page.
        rows = [tuple(_COLUMNS), *(row[:4] for row in added)]
        return Corrections(path, [], []), spreadsheet.lines(rows, for_people=True).encode("utf-8-sig")
    rows_read = _open_rows(path)
    before = _parse(rows_read)
    encoding = decoding.read_text(path, _MOST_BYTES).encoding
    delimiter = rows_read.delimiter
    try:
        lines = re.split("(\r\n|\n|\r)", stored.decode(encoding))  # Lines alternate with their ends.
        cells = (next(csv.reader([line.lstrip("\ufeff")], delimiter=delimiter or ","), []) for line in lines)
        names = ([name.strip() for name in header] for header in cells)
        at, header = next((at, row) for at, row in enumerate(names) if set(rows_read.headers.values()) <= set(row))
        columns = {role: rows_read.headers.get(role, role) for role in _COLUMNS}
        for name in columns.values():
            if name not in header:
                header.append(name)
                lines[at] += delimiter + name
        line_end = lines[at + 1] if at + 1 < len(lines) else "\n"
        text = io.StringIO()
        text.write("".join(lines) + (line_end if lines[-1] else ""))
        writer = csv.writer(text, delimiter=delimiter, lineterminator=line_end)
        for row in added:
            by_header = dict(zip(columns.values(), map(spreadsheet.escape_formula, row[:4]), strict=True))
            writer.writerow([by_header.get(name, "") for name in header])
        return before, text.getvalue().encode(encoding)
    except (UnicodeError, StopIteration, csv.Error):
        raise _cannot_extend(path) from None


def _cannot_extend(path: Path) -> InputError:
    return InputError(f"rows cannot be added to {path} in its present form. Save it as CSV in UTF-8.")


def _has_content(path: Path) -> bool:
    try:
        return path.stat().st_size > 16 or bool(path.read_bytes().strip(b"\xef\xbb\xbf \r\n"))
    except FileNotFoundError:
        if path.is_symlink():
            raise InputError(f"{path} links to a file that does not exist. Check that its disk is mounted.") from None
        return False


def _open_rows(path: Path) -> Rows:
    return Rows(path, _COLUMNS, required=[["tag"], ["path", "image"], ["label"]])


def _parse(rows: Rows) -> Corrections:
    found = []
    unanswered = []
    for cells in rows:
        texts = ("" if cell is None else str(cell).strip() for cell in cells)
        tag, path, label, image = (spreadsheet.unescape_formula(text) for text in texts)
        if any(_MERGE_MARK.match(text) for text in (tag, path, label, image)):
            raise rows.error("git has marked a conflict here. Keep the rows of both sides, and delete the marks.")
        if label == rows.headers.get("label") or not (tag or path or label or image):  # Joined tables repeat headers.
            continue
        if not _HASH.fullmatch(image.lower()):
            # People also head a column of paths "image", and a spreadsheet may turn a hash into a number.
            path = path or image
            image = ""
        if not tag or not (path or image):
            raise rows.error(f"this row has no {'path' if tag else 'tag'}. Fill it in, or delete the row.")
        if not label:
            unanswered.append(rows.line)
        elif label.lower() not in _ANSWERS:
            raise rows.error(f'the label "{label[:80]}" is unknown. Write 1, 0, skip or undo.')
        else:
            found.append(Correction("_".join(tag.split()), path, _ANSWERS[label.lower()], image.lower(), rows.line))
    warnings = list(rows.warnings)
    if unanswered:
        warnings.append(
            f"{rows.path}:{unanswered[0]}: the label is empty, so the row has no effect ({len(unanswered):,} in all). "
            "Write 1, 0, skip or undo."
        )
    return Corrections(rows.path, found, warnings)
