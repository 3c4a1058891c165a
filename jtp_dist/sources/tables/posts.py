"""Turn a table's rows into the labels and families of the images that they name."""

import glob
from collections.abc import Iterator, Sequence
from pathlib import Path

from jtp_dist.errors import InputError
from jtp_dist.runtime import stop
from jtp_dist.sources.base import TextSource, is_many
from jtp_dist.sources.listing import Listing, Parsed
from jtp_dist.sources.tables import flags
from jtp_dist.sources.tables.claims import Claims
from jtp_dist.sources.tables.matches import ALSO_LABELS, USUAL_HEADERS, Matches, NoProbability, Post
from jtp_dist.sources.tables.rows import Rows
from jtp_dist.sources.text.reader import LabelReader
from jtp_dist.storage.documents import Settings


class Columns(Settings):
    """The headers of a table's columns, where they are not the usual ones."""

    path: str | None = None
    tags: str | None = None
    id: str | None = None
    md5: str | None = None
    parent: str | None = None
    deleted: str | None = None
    positive: str | None = None


class NoImages(InputError):
    """None of a table's rows names an image."""


class Unlabelled(InputError):
    """A table's rows name images, and give them no labels."""


def parts_of(path: Path) -> list[Path]:
    """Return a table's files. A `*` in the file name stands for the parts of one table."""
    if "*" not in path.name or path.exists():
        return [path]
    return sorted(path.parent.glob(glob.escape(path.name).replace("[*]", "*"))) or [path]


class Table:
    def __init__(self, path: Path, columns: Columns, settings: TextSource) -> None:
        self._path = path
        self._parts = parts_of(path)
        self._named = columns.model_dump(exclude_none=True)  # The headers that the user gave, by role.
        self._settings = settings
        self._unusable = set(self._named.values())  # Headers that no other role may take.

    def read_header(self) -> Rows:
        """Read the first part up to its first row, which tells the table's headers or raises what is wrong."""
        rows = self._open(self._parts[0])
        next(iter(rows), None)
        return rows

    def _open(self, part: Path) -> Rows:
        named = self._named
        columns = {
            role: (named[role],) if role in named else [name for name in usual if name not in self._unusable] or [role]
            for role, usual in USUAL_HEADERS.items()
        }
        return Rows(
            part,
            columns,
            required=[["path", "md5", "id"], ["tags"], *([role] for role in named if role != "tags")],
            last="tags",
            advice='Name other columns under "columns".',
            encoding=self._settings.encoding,
            others=None if "tags" in named else "tags",
        )

    def label(self, listing: Listing, tag_names: Sequence[str], hashes_folder: Path | None) -> None:
        """Fill in the listing's entries, and leave out those of deleted posts."""
        claims = Claims(listing, self._path, hashes_folder)
        try:
            found = self._read(claims, tag_names)
        except NoProbability as fault:
            listing.warnings.append(str(fault))
            self._unusable.add("score")
            found = self._read(claims, tag_names)
        if found.has_flags_for_text(tag_names) and "tags" not in self._named:
            self._unusable.update(ALSO_LABELS)
            found = self._read(claims, tag_names)
        images = claims.settle([(post.images, post.guess) for post in found.posts])
        claims.save_md5s()
        if not found.count:
            raise NoImages(f"{self._path} has no rows. Export or download it again.")
        if not any(images):
            raise NoImages(
                f"no row of {self._path} names an image in {listing.root}, such as {listing.entries[0].path}. "
                'Set "images" to the folder that the rows refer to; its disk may be unmounted.'
            )
        listing.warnings += found.warnings
        self._report_absent(listing, found, images, claims)
        self._fill(listing, found, images, tag_names)

    def _read(self, claims: Claims, tag_names: Sequence[str]) -> Matches:
        found = Matches(self._open(self._parts[0]), tag_names, "positive" in self._named)
        for part in self._parts:
            found.add(self._open(part), claims)
        return found

    def _fill(self, listing: Listing, found: Matches, images: list[Sequence[int]], tag_names: Sequence[str]) -> None:
        by_flags = found.flag_columns.parsed() if "tags" not in found.rows.headers else {}
        for header in found.flag_columns.doubtful[:1]:
            listing.warnings.append(
                f"{found.flag_columns.passed_over[header]}, so that column is passed over, and each column of 1 and 0 "
                'is read as a label. If it holds the labels, name it as "tags" under "columns".'
            )
        if by_flags:
            listing.skipped.add("columns that hold no labels", *found.flag_columns.passed_over)
        reader = LabelReader(listing, self._settings, tag_names)
        for key, texts in found.texts.items():
            reader.add(texts, key)

        def said_by(post: Post) -> Parsed:
            if post.row.number in by_flags:
                return by_flags[post.row.number]
            said = reader.labels(post.row)
            if post.flag == flags.BLANK:
                return Parsed((), said.labels)
            if post.flag == flags.NO:
                return Parsed((), (), said.labels)
            return said if post.flag is None else said._replace(answered=said.labels)

        entries = listing.entries
        posts_of: dict[int, list[Post]] = {}
        for post, indices in zip(found.posts, images, strict=True):
            for index in indices:
                posts_of.setdefault(index, []).append(post)
        table = f"{self._path}#"  # The ids of two tables have nothing to do with each other.
        deleted = set()
        for index, posts in posts_of.items():
            stop.check()
            if not (posts := [post for post in posts if not post.deleted]):
                deleted.add(index)
                continue
            entry = entries[index].saying(Parsed.union(list(map(said_by, posts))))
            if entry.labels is None and posts[0].row.number in by_flags:  # Blanks alone are absent labels there.
                entry = entry._replace(labels=())
            for post in reversed(posts):
                if post.id:
                    entry = entry._replace(post=table + post.id)
                if post.parent:
                    entry = entry._replace(parent=table + post.parent)
            entries[index] = entry
        reader.finish(self._path)
        if not any(entry.labels for entry in entries):
            if "tags" not in found.rows.headers and not found.texts:
                raise Unlabelled(str(found.missing_labels()))
            raise Unlabelled(
                f"{self._path}: every row that has an image is deleted or has no labels. "
                'Export it again, or name the column of labels under "columns".'
            )
        if deleted:
            listing.skipped.add("deleted posts", *(entries[index].path for index in sorted(deleted)))
            listing.entries = [entry for index, entry in enumerate(entries) if index not in deleted]

    def _report_absent(self, listing: Listing, found: Matches, images: list[Sequence[int]], claims: Claims) -> None:
        """Record the rows without an image, and warn if there are many of those, or many images without a row."""
        has_image = bytearray(found.count)
        for post, indices in zip(found.posts, images, strict=True):
            has_image[post.row.number] = bool(indices)
        absent = has_image.count(0)

        def absent_rows() -> Iterator[str]:
            is_found = iter(has_image)
            for rows in map(self._open, self._parts):
                for path, md5, number, *_ in rows:
                    if not next(is_found, True):
                        yield f"{rows.place}: {path or md5 or number!s:.1000}"

        listing.skipped.add_on_demand("rows without an image", absent, absent_rows)
        claimed = {index for indices in images for index in indices}
        bare = [entry.path for index, entry in enumerate(listing.entries) if index not in claimed]
        # A booru's export has millions of rows of which the user has no image. That is a fault only beside bare images.
        has_many_absent = is_many(absent, found.count) and (bare or "path" in found.rows.headers)
        if not has_many_absent and not is_many(len(bare), len(listing.entries)):
            return
        faults = []
        if absent:
            faults.append(f"{absent:,} of {found.count:,} rows name no image, such as {next(absent_rows(), '')}")
        if bare:
            faults.append(
                f"{len(bare):,} of {len(listing.entries):,} images have no row and are unlabelled, such as {bare[0]}"
            )
        if others := sorted(set(claims.with_another_md5) - claimed):
            example = listing.entries[others[0]].path
            faults.append(f"{len(others):,} of them have a row's id in their name but another md5, as {example} has")
        listing.warnings.append(f'{self._path}: {"; ".join(faults)}. Check "images", and how the files are named.')
