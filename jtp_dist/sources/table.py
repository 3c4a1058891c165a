"""A table with a row for each image: a booru's export, or a sheet of paths and labels."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

from jtp_dist.errors import InputError
from jtp_dist.sources import nested
from jtp_dist.sources.base import Recognised, Survey, TextSource, folders_with_images, unlabelled
from jtp_dist.sources.captions import CaptionsSource, captioned_share
from jtp_dist.sources.listing import Listing, Skipped
from jtp_dist.sources.masks import without_masks
from jtp_dist.sources.sidecars import sidecars_of
from jtp_dist.sources.tables.posts import Columns, NoImages, Table, Unlabelled, parts_of
from jtp_dist.sources.tables.rows import MissingColumns

_TABLE_SUFFIX = re.compile(r"\.(csv|tsv|json|jsonl|ndjson)(\.gz)?$|\.parquet$", re.IGNORECASE)
_DATE = re.compile(r"20\d\d-?[01]\d-?[0-3]\d")
_FOLDERS_TRIED = 3


class TableSource(TextSource):
    recognition_order = 20

    kind: Literal["table"] = "table"
    images: Path | None = None
    columns: Columns = Columns()

    def root(self, demo_folder: Path) -> Path:
        return self.images or self.path.parent

    def protected_folder(self) -> Path | None:
        # The table's own folder is only where the search for images begins, and often holds the manifest too.
        return self.images

    def read(self, root: Path, tag_names: Sequence[str], hashes_folder: Path | None = None) -> Listing:
        table = Table(self.path, self.columns, self)
        table.read_header()  # A wrong table is refused before the walk.
        listing = unlabelled(root, *folders_with_images(root, tag_names))
        table.label(listing, tag_names, hashes_folder)
        return listing

    @classmethod
    def recognise(cls, survey: Survey) -> Recognised:
        """Accept each table whose rows name images in a likely folder, unless most images have captions."""
        if not survey.images:
            return []
        if not survey.kind and captioned_share(survey) >= 0.5 and (found := CaptionsSource.recognise(survey)):
            return found
        found = []
        for path, parts in label_tables(survey).items():
            survey.used.update(parts)
            try:
                found.append(cls._with_images(path, survey))
            except InputError as fault:
                survey.notes.append(f"Not used: {fault}")
                if isinstance(fault, Unlabelled):
                    survey.unread.append(str(fault))
        return found

    @classmethod
    def _with_images(cls, path: Path, survey: Survey) -> tuple["TableSource", Listing]:
        """Read a table with the first of the likely folders in which it finds images."""
        faults = []
        for prefix in _likely_folders(path, survey):
            below = [
                folder._replace(prefix=folder.prefix.removeprefix(prefix))
                for folder in survey.folders
                if folder.prefix.startswith(prefix)
            ]
            source = cls(path=path, images=survey.root / prefix)
            listing = unlabelled(survey.root / prefix, without_masks(below, (), Skipped()), Skipped())
            try:
                Table(path, source.columns, source).label(listing, (), None)
                return source, listing
            except NoImages as fault:
                faults.append(fault)
        raise faults[0]


def tables_in(survey: Survey) -> Iterator[Path]:
    """Yield the files that may be tables: those with such a suffix that are no image's sidecar."""
    for folder in survey.folders:
        names = list(filter(_TABLE_SUFFIX.search, folder.others))
        sidecars = {name for own in sidecars_of([file.name for file in folder.images], names).values() for name in own}
        # Among sidecars, JSON without an image belongs to a video or to a deleted file.
        strays = {name for name in names if name.endswith(".json")} if len(sidecars) > 1 else set()
        strays -= {"meta.json", "metadata.json", "labels.json"}
        yield from (survey.root / folder.prefix / name for name in names if name not in sidecars and name not in strays)


def label_tables(survey: Survey) -> dict[Path, list[Path]]:
    """Return the files of each table of images, by its path. Of dated exports, only the newest is read."""
    alike: dict[Path, list[Path]] = {}
    for path in tables_in(survey):
        if path not in survey.used and not path.name.endswith(".corrections.csv"):
            alike.setdefault(path.with_name(re.sub(r"\d+(?:\D{1,4}\d+)*", "*", path.name)), []).append(path)
    tables = {}
    for pattern, paths in alike.items():
        if len(paths) > 1 and all(_DATE.search(path.name) for path in paths):
            tables[max(paths)] = [max(paths)]
        elif len(paths) > 1 and parts_of(pattern) == sorted(paths):
            tables[pattern] = paths
        else:
            tables |= {path: [path] for path in paths}
    return {path: parts for path, parts in tables.items() if _is_about_images(parts[0])}


def _is_about_images(path: Path) -> bool:
    """Whether a table has labels, or names files. A booru's other exports have only an id."""
    try:
        rows = Table(path, Columns(), TableSource(path=path)).read_header()
    except MissingColumns:
        return False
    except InputError:
        return True  # Reading it gives the user the cause.
    has_lists = nested.label_keys(tuple(rows.other_headers))
    return bool(has_lists) or not rows.headers.keys().isdisjoint(("path", "md5", "tags"))


def _likely_folders(table: Path, survey: Survey) -> list[str]:
    """Return the prefixes of the folders that a table's paths may begin at: its own, those above, and the fullest."""
    own = table.parent.relative_to(survey.root).parts
    likely = []
    for depth in range(len(own), -1, -1):
        above = "".join(f"{name}/" for name in own[:depth])
        images = Counter[str]()
        for folder in survey.folders:
            if folder.images and folder.prefix.startswith(above):
                name, slash, _ = folder.prefix.removeprefix(above).partition("/")
                images[above + name + slash] += len(folder.images)
        if images:
            likely += [above, *(prefix for prefix, _ in images.most_common(_FOLDERS_TRIED))]
    return list(dict.fromkeys(likely))
