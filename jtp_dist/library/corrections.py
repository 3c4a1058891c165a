"""The table of corrections: a person's answers on single images, which override every source.

People also edit the table in a spreadsheet and keep it in git. So rows are only ever added, and the last row wins.
"""

import codecs
import csv
import io
import os
import re
import tempfile
from collections.abc import Callable, Collection, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from jtp_dist.errors import InputError, Stopped
from jtp_dist.library.image_table import hex_hashes
from jtp_dist.sources.labels import normalise
from jtp_dist.sources.tables.rows import Rows
from jtp_dist.storage import appending, decoding, files, spreadsheet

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
_BLANK = b"\xef\xbb\xbf \r\n"
_TRIES = 5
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
    """Add rows in the table's own columns, delimiter and line ends, and return the table once they are on the disk."""
    added = list(added)
    real = path.resolve()
    with files.locked(real.with_name(f".{real.name}.lock"), str(path), _LOCK_SECONDS):
        # People and their editors take no lock, so the table may change at any moment.
        for _ in range(_TRIES):
            stored = _stored(real)
            try:
                addition = _addition(path, stored, added)
                table = _rehearse(path, addition.applied_to(stored), added)
            except InputError:
                if stored == _stored(real):
                    raise
                continue
            if addition.write(real, stored):
                return table
    raise Stopped(f"another program keeps rewriting {path}. Answer again when it has ended.")


def _stored(path: Path) -> bytes:
    return files.read_bytes(path) if path.exists() else b""


class _Addition(NamedTuple):
    """The bytes that add rows to a table, in its encoding."""

    rows: bytes
    encoding: str = "utf-8"
    line_end: str = "\n"
    headers: str = ""  # Those that the table lacks, each after a delimiter.
    header_end: int = 0  # The offset at which they belong.

    def applied_to(self, stored: bytes) -> bytes:
        headers = self.headers.encode(self.encoding)
        return stored[: self.header_end] + headers + stored[self.header_end :] + self._break_after(stored) + self.rows

    def write(self, path: Path, stored: bytes) -> bool:
        """Return whether the file has the rows. It does not if it was `stored`, and an editor has saved it since."""
        now = _stored(path)
        if not now.startswith(stored):
            return False
        if self.headers:
            if line_end := self._break_after(now):
                appending.append(path, line_end)
            empty_lines = ("\n" * len(self.headers)).encode(self.encoding)
            appending.insert(path, self.header_end, self.headers.encode(self.encoding), empty_lines)
            now = _stored(path)
        appending.append(path, self._break_after(now) + self.rows)
        return self.rows in _stored(path)

    def _break_after(self, stored: bytes) -> bytes:
        is_whole = not stored or stored.endswith(tuple(end.encode(self.encoding) for end in "\r\n"))
        return b"" if is_whole else self.line_end.encode(self.encoding)


def _addition(path: Path, stored: bytes, added: Sequence[Correction]) -> _Addition:
    if not stored.strip(_BLANK):
        # Without the byte-order mark, Excel would take the file for its local code page.
        lines = spreadsheet.lines([tuple(_COLUMNS), *(row[:4] for row in added)], for_people=True)
        return _Addition(lines.encode("utf-8" if stored else "utf-8-sig"))
    table = _open_rows(path)
    next(iter(table), None)
    try:
        encoding = decoding.decode(stored, path).encoding
        if encoding == "utf-16":  # That codec would put a byte-order mark before the new rows.
            encoding = "utf-16-be" if stored.startswith(codecs.BOM_UTF16_BE) else "utf-16-le"
        for line in re.finditer("([^\r\n]*)(\r\n|\n|\r|$)", stored.decode(encoding)):
            cells = next(csv.reader([line[1].lstrip("\ufeff")], delimiter=table.delimiter or ","), [])
            header = [name.strip() for name in cells]
            if table.delimiter and set(table.headers.values()) <= set(header):
                header_end = len(line.string[: line.end(1)].encode(encoding))
                break
        else:
            raise _cannot_extend(path)
        columns = [table.headers.get(role, role) for role in _COLUMNS]
        lacking = [name for name in columns if name not in header]
        line_end = line[2] or "\n"
        text = io.StringIO()
        writer = csv.DictWriter(text, header + lacking, delimiter=table.delimiter, lineterminator=line_end)
        writer.writerows(dict(zip(columns, map(spreadsheet.escape_formula, row[:4]), strict=True)) for row in added)
        headers = "".join(table.delimiter + name for name in lacking)
        return _Addition(text.getvalue().encode(encoding), encoding, line_end, headers, header_end)
    except (decoding.NotText, UnicodeError, csv.Error):
        raise _cannot_extend(path) from None


def _rehearse(path: Path, extended: bytes, added: Sequence[Correction]) -> Corrections:
    """Read `extended`, which must hold the table's rows as they read today, and then the added ones."""
    before = Corrections.read(path)
    with tempfile.NamedTemporaryFile() as copy:
        Path(copy.name).write_bytes(extended)
        try:
            after = _parse(_open_rows(Path(copy.name))).rows
        except InputError:
            raise _cannot_extend(path) from None
    earlier = before.rows[: len(after) - len(added)]  # The others were appended by somebody just now.
    if [row[:4] for row in after] != [row[:4] for row in (*earlier, *added)]:
        raise _cannot_extend(path)
    return replace(before, rows=after)


def _cannot_extend(path: Path) -> InputError:
    return InputError(f"rows cannot be added to {path} in its present form. Save it as CSV in UTF-8.")


def _has_content(path: Path) -> bool:
    try:
        return path.stat().st_size > 16 or bool(path.read_bytes().strip(_BLANK))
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
