"""The table of corrections: a person's answers on single images, which override every source.

People also edit the table in a spreadsheet and keep it in git. So rows are only ever added, and the last row wins.
"""

import os
import re
import tempfile
from collections.abc import Callable, Collection, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple

from jtp_dist.errors import InputError, Stopped
from jtp_dist.library import added_rows
from jtp_dist.manifest.settings import MAX_TAGS
from jtp_dist.runtime import stop
from jtp_dist.sources.labels import normalise
from jtp_dist.sources.tables import flags
from jtp_dist.sources.tables.lookup import Ambiguous
from jtp_dist.sources.tables.rows import Rows
from jtp_dist.storage import decoding, files, spreadsheet

# "skip" leaves the image out of the tag. "undo" withdraws the earlier rows, so that the sources decide again.
Answer = Literal["1", "0", "skip", "undo"]
ImageAt = Callable[[Path, str], str | None]  # As `PathIndex`.

MAX_ROWS = 2_000_000
MAX_BYTES = 256 * 2**20

_COLUMNS = {
    "tag": ("tag",),
    "path": ("path", "file_path", "image_path", "file_name", "file"),
    "label": ("label", "answer"),
    "image": ("image", "hash"),
}
_HASH = re.compile("[0-9a-f]{32}")
_MERGE_MARK = re.compile("<{7}|={7}$|>{7}")
_BLANK = b"\xef\xbb\xbf \r\n"
_TOO_MANY = "Give so many labels as a source of the kind table."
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


@dataclass(frozen=True)
class Corrections:
    """The rows of a table, in the file's order."""

    path: Path
    rows: list[Correction]
    warnings: list[str]
    is_located: bool = False

    @classmethod
    def read(cls, path: Path) -> "Corrections":
        """A table that does not exist yet has no rows."""
        if _has_content(path):
            return _parse(_open_rows(path))
        warning = f"{path} is empty, so no label is corrected. Restore it if it had rows, and delete it otherwise."
        return cls(path, [], [warning] if path.exists() else [])

    @property
    def images(self) -> set[str]:
        return {row.image for row in self.rows if row.image}

    def following(self, successors: Mapping[str, str]) -> "Corrections":
        """The rows with today's hashes. `successors` has the new hash of each image whose metadata was rewritten."""
        rows = [row._replace(image=successors[row.image]) if row.image in successors else row for row in self.rows]
        return replace(self, rows=rows)

    def located(self, image_at: ImageAt) -> "Corrections":
        """The rows with the hash of the image that each means, or with none if its path finds no image.

        A hash outranks its path, where another image may lie by now. But a row that is filled down in a spreadsheet, or
        copied, and then given a new path, still has the hash of the row above.
        """
        if self.is_located:
            return self
        folder = self.path.parent

        @cache
        def find(path: str) -> str | Ambiguous | None:
            stop.check()
            try:
                return image_at(folder, path) if path else None
            except Ambiguous as error:
                return error

        first_paths: dict[str, str] = {}
        rows = []
        doubtful = []
        displaced = []
        for row in self.rows:
            found = find(row.path)
            first = first_paths.get(row.image, row.path)
            if row.image and row.path:
                first_paths[row.image] = first
            if not row.image or (row.path and first != row.path and find(first) == row.image):
                if isinstance(found, Ambiguous):
                    raise InputError(f"{self.path}:{row.line}: {found}")
                rows.append(Correction(row.tag, row.path, row.label, found or "", row.line))
            elif not isinstance(found, str) or found == row.image:
                rows.append(row)
            elif first != row.path:  # Either the row was copied, or its image has been renamed twice.
                doubtful.append(row)
            else:
                rows.append(row)
                displaced.append(row)
        warnings = [
            f"{self.path}:{some[0].line}: the image cell is not that of the file now at {some[0].path}, {result} "
            f"({len(some):,} in all). Empty that cell if the answer is for this file, and otherwise the path."
            for some, result in ((displaced, "and the row follows the cell"), (doubtful, "so the row has no effect"))
            if some
        ]
        return Corrections(self.path, rows, self.warnings + warnings, is_located=True)

    def answers(
        self, images: Container[str], image_at: ImageAt, tags: Collection[str], canonical: Callable[[str], str] = str
    ) -> Answers:
        """Match the rows with a library, given its `images` by hash and a way to find them by path.

        A row is for the one of `tags` with its exact name, or else for those with the same label once `canonical` has
        resolved aliases. Any other row is listed under the first spelling of its label.
        """
        by_label: dict[str, list[str]] = {}
        for name in tags:
            by_label.setdefault(canonical(normalise(name)), []).append(name)
        exact = set(tags)
        names_for = cache(lambda tag: [tag] if tag in exact else by_label.setdefault(canonical(normalise(tag)), [tag]))
        is_present = cache(lambda image: bool(image) and image in images)
        located = self.located(image_at)
        found = Answers(warnings=list(located.warnings))
        gone: dict[tuple[str, str], Correction] = {}
        for row in located.rows:
            image = row.image
            for name in names_for(row.tag):
                if not is_present(image):
                    gone[name, image or row.path] = row
                    continue
                answers = found.by_tag.setdefault(name, {})
                answers.pop(image, None)
                if row.label != "undo":
                    answers[image] = row.label
        found.by_tag = {name: answers for name, answers in found.by_tag.items() if answers}
        found.gone = [row for row in gone.values() if row.label != "undo"]
        if found.gone:
            found.warnings.append(self._gone_warning(found.gone))
        return found

    def file_of(self, row: Correction) -> Path:
        return Path(os.path.abspath(self.path.parent / row.path.replace("\\", "/")))

    def _gone_warning(self, gone: Sequence[Correction]) -> str:
        first = gone[0]
        return (
            f"{self.path}: {len(gone):,} {'row names an image' if len(gone) == 1 else 'rows name images'} that no "
            f"source has, such as {first.path or first.image} on line {first.line}. They are kept, and have no effect."
        )


def correction_for(table: Path, tag: str, file: Path, image: str, label: Answer) -> Correction:
    """The row that gives `label` to the image `file`, whose hash is `image`."""
    path = decoding.name_as_text(os.path.relpath(file, table.parent))
    return Correction(tag, " ".join(path.splitlines()).strip(), label, image)


def append(path: Path, added: Iterable[Correction]) -> Corrections:
    """Add rows in the table's own columns, delimiter and line ends, and return the table once they are on the disk."""
    added = list(added)
    cells = [row[:4] for row in added]
    real = path.resolve()
    with files.locked(real.with_name(f".{real.name}.lock"), str(path), _LOCK_SECONDS):
        # People and their editors take no lock, so the table may change at any moment.
        for _ in range(_TRIES):
            stored = added_rows.content_of(real)
            try:
                if stored.strip(_BLANK):
                    addition = added_rows.further_rows(_open_rows(path), stored, list(_COLUMNS), cells)
                else:
                    addition = added_rows.first_rows(stored, list(_COLUMNS), cells)
                table = _rehearse(path, addition.applied_to(stored), added)
            except InputError:
                if stored == added_rows.content_of(real):
                    raise
                continue
            if addition.write(real, stored):
                return table
    raise Stopped(f"another program keeps rewriting {path}. Answer again when it has ended.")


def _rehearse(path: Path, extended: bytes, added: Sequence[Correction]) -> Corrections:
    """Read `extended`, which must hold the table's rows as they read today, and then the added ones."""
    before = Corrections.read(path)
    with tempfile.NamedTemporaryFile() as copy:
        Path(copy.name).write_bytes(extended)
        try:
            after = _parse(_open_rows(Path(copy.name))).rows
        except InputError:
            raise added_rows.cannot_extend(path) from None
    earlier = before.rows[: len(after) - len(added)]  # The others were appended by somebody just now.
    if [row[:4] for row in after] != [row[:4] for row in (*earlier, *added)]:
        raise added_rows.cannot_extend(path)
    return replace(before, rows=after)


def _has_content(path: Path) -> bool:
    try:
        return path.stat().st_size > 16 or bool(path.read_bytes().strip(_BLANK))
    except FileNotFoundError:
        if path.is_symlink():
            raise InputError(f"{path} links to a file that does not exist. Check that its disk is mounted.") from None
        return False


def _open_rows(path: Path) -> Rows:
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_BYTES // 2**20} MiB. {_TOO_MANY}")
    return Rows(path, _COLUMNS, required=[["tag"], ["path", "image"], ["label"]])


def _parse(rows: Rows) -> Corrections:
    found: list[Correction] = []
    unanswered = []
    names: dict[str, str] = {}  # Rows share one string for each tag.
    answer_for = cache(_answer)
    for cells in rows:
        tag, path, label, image = texts = [_text(cell) for cell in cells]
        answer = answer_for(label)
        if not answer and any(map(_MERGE_MARK.match, texts)):
            raise rows.error("git has marked a conflict here. Keep the rows of both sides, and delete the marks.")
        if label == rows.headers.get("label") or not any(texts):  # Joined tables repeat their headers.
            continue
        if image and not _HASH.fullmatch(image.lower()):
            # People also head a column of paths "image", and a spreadsheet may turn a hash into a number.
            path = path or image
            image = ""
        if not tag or not (path or image):
            raise rows.error(f"this row has no {'path' if tag else 'tag'}. Fill it in, or delete the row.")
        if tag not in names:
            names[tag] = "_".join(tag.split())
        if answer:
            found.append(Correction(names[tag], path, answer, image.lower(), rows.line))
        elif label:
            raise rows.error(f'the label "{label[:80]}" is unknown. Write 1, 0, skip or undo.')
        else:
            unanswered.append(rows.line)
        if len(found) > MAX_ROWS or len(names) > MAX_TAGS:
            raise rows.error(f"this passes the limit of {MAX_ROWS:,} rows, or that of {MAX_TAGS:,} tags. {_TOO_MANY}")
    warnings = list(rows.warnings)
    if unanswered:
        warnings.append(
            f"{rows.path}:{unanswered[0]}: the label is empty, so the row has no effect ({len(unanswered):,} in all). "
            "Write 1, 0, skip or undo."
        )
    return Corrections(rows.path, found, warnings)


def _text(cell: object) -> str:
    text = "" if cell is None else str(cell).strip()
    return spreadsheet.unescape_formula(text) if text.startswith("'") else text


def _answer(label: str) -> Answer | None:
    words: dict[str, Answer] = {"skip": "skip", "undo": "undo"}
    meanings: dict[int, Answer] = {flags.YES: "1", flags.NO: "0"}
    # In a column of flags a cross marks a yes, but as an answer it may as well mean "wrong".
    return None if label.lower() == "x" else words.get(label.lower()) or meanings.get(flags.flag(label))
