"""Images in tar shards, labelled by the shards' .txt, .json or .cls members, or by a table."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Literal

from jtp_dist.errors import InputError
from jtp_dist.sources import tars
from jtp_dist.sources.base import Recognised, Survey, TextSource, unlabelled
from jtp_dist.sources.labels import distinct
from jtp_dist.sources.listing import Listing, Skipped
from jtp_dist.sources.masks import without_masks
from jtp_dist.sources.nested import BrokenList, with_class_names
from jtp_dist.sources.reading import folders_in_tars, tars_in
from jtp_dist.sources.sidecars import MAX_BYTES, is_sidecar, label_from_sidecars, sidecars_of
from jtp_dist.sources.table import label_tables
from jtp_dist.sources.tables.posts import Columns, Table
from jtp_dist.sources.walk import OTHER_FILES, Folder, walk
from jtp_dist.storage import decoding

# WebDataset's key ends at a name's first dot, so `1.image.jpg` and `1.caption.txt` are one sample.
_SAMPLE_TEXT = re.compile(r"([^.]+)(?:\.[a-z_]+)?(\.txt|\.json)", re.IGNORECASE)
_GZ = re.compile(r"\.gz$", re.IGNORECASE)
_CLASS_LISTS = ("classnames.txt", "classes.txt")  # One name to a line, in the order of the class numbers.


class WebDatasetSource(TextSource):
    """`path` is a folder of tars, or one tar."""

    recognition_order = 5

    kind: Literal["webdataset"] = "webdataset"
    table: Path | None = None
    columns: Columns = Columns()

    def root(self, demo_folder: Path) -> Path:
        return self.protected_folder() or self.path.parent

    def protected_folder(self) -> Path | None:
        return None if tars.is_tar(self.path.name) and not self.path.is_dir() else self.path

    def read(self, root: Path, tag_names: Sequence[str], hashes_folder: Path | None = None) -> Listing:
        paths, skipped = _find_tars(root) if root == self.path else ([self.path.name], Skipped())
        folders, warnings = folders_in_tars(root, paths, hashes_folder, skipped)
        folders = without_masks(folders, tag_names, skipped)
        if not folders:
            raise InputError(f"{self.path} holds no tar with images. Check the path; its disk may be unmounted.")
        listing = unlabelled(root, folders, skipped)
        listing.warnings += warnings
        if self.table:
            Table(self.table, self.columns, self).label(listing, tag_names, hashes_folder)
        else:
            self._label_from_members(listing, folders, set(paths), tag_names, hashes_folder)
        return listing

    def _label_from_members(
        self,
        listing: Listing,
        folders: Sequence[Folder],
        paths: set[str],
        tag_names: Sequence[str],
        hashes_folder: Path | None,
    ) -> None:
        # Members are looked up under the names that a loose image's sidecars would have.
        renamed = {
            folder.prefix + name[:-3]: folder.prefix + name
            for folder in folders
            for name in folder.others
            if _GZ.search(name)
        }
        folders = [folder._replace(others=[_GZ.sub("", name) for name in folder.others]) for folder in folders]
        for folder in folders:
            renamed |= {name: renamed.get(member, member) for name, member in sidecars_by_key(folder).items()}
        others = list(
            dict.fromkeys([*renamed, *(folder.prefix + name for folder in folders for name in folder.others)])
        )
        if not any(map(tars.holds_labels, others)):
            raise InputError(
                f"the tars in {self.path} have no .txt, .json or .cls members beside their images, such as "
                f'{listing.entries[0].path}. Set "table" on the source to the table of their labels.'
            )

        @lru_cache(maxsize=1)  # Entries come tar by tar.
        def texts_of(tar: str) -> dict[str, bytes]:
            return tars.Tar.open(listing.root / tar, hashes_folder).texts(hashes_folder)

        def read(path: str) -> bytes:
            path = renamed.get(path, path)
            end = path.index("/")
            while path[:end] not in paths:
                end = path.index("/", end + 1)
            return decoding.unpack(texts_of(path[:end])[path[end + 1 :]], f"{listing.root}/{path}", MAX_BYTES)

        classes = self._classes(listing, {path for path in others if path.endswith(".cls")}, read)
        try:
            if not classes or any(map(is_sidecar, others)):
                label_from_sidecars(listing, others, self, tag_names, read)
        except InputError as fault:
            if not classes:
                raise
            listing.warnings.append(f"Only the .cls members give labels, because {fault}")
        for index, label in classes.items():
            entry = listing.entries[index]
            listing.entries[index] = entry._replace(labels=distinct([*(entry.labels or ()), label]))
        listing.skipped.discard(OTHER_FILES, {path for path in renamed.values() if tars.holds_labels(path)})

    def _classes(self, listing: Listing, members: set[str], read: Callable[[str], bytes]) -> dict[int, str]:
        """Return the class of each entry that has one among the .cls `members`: its name if known, or its number."""
        if not members:
            return {}
        lists = (folder / name for folder in (listing.root, listing.root.parent) for name in _CLASS_LISTS)
        file = next(filter(Path.is_file, lists), None)
        names = decoding.read_text(file, MAX_BYTES, self.encoding).text.splitlines() if file else []
        classes = {}
        for index, entry in enumerate(listing.entries):
            folder, _, name = entry.path.rpartition("/")
            keys = (f"{folder}/{key}.cls" for key in (name.rpartition(".")[0], name.partition(".")[0]))
            if member := next(filter(members.__contains__, keys), None):
                text = decoding.decode(read(member), f"{listing.root}/{member}", self.encoding).text.strip()
                try:
                    label = with_class_names(text, names)
                except BrokenList as fault:
                    raise InputError(f"{listing.root}/{member}, with the names in {file}: {fault}") from None
                if label not in (None, "", "-1"):
                    classes[index] = label
        listing.skipped.discard(OTHER_FILES, members | set(_CLASS_LISTS))
        return classes

    @classmethod
    def recognise(cls, survey: Survey) -> Recognised:
        """Accept tars that hold more images than lie loose. Their members label them, or else tables."""
        paths = tars_in(survey.folders)
        if not paths:
            return []
        if survey.images and not survey.kind and _count_images(survey.root, paths) <= survey.images:
            survey.notes.append(f"Not used: {len(paths):,} tar(s) beside the images, such as {paths[0]}.")
            return []
        found: Recognised = []
        faults = []
        tables: list[tuple[Path | None, list[Path]]] = [(None, []), *label_tables(survey).items()]
        for table, parts in tables:
            source = cls(path=survey.root, table=table) if table else cls(path=survey.root)
            try:
                listing = source.read(survey.root, ())
            except tars.UnreadableTar:
                raise
            except InputError as fault:
                faults.append(str(fault))
                continue
            labelled = sum(entry.labels is not None for entry in listing.entries)
            if labelled:
                found.append((source, listing))
            survey.used.update(parts, () if table else (survey.root / name for name in _CLASS_LISTS))
            if not table and 2 * labelled >= len(listing.entries):
                break
        if not found:
            raise InputError(" ".join(faults) or f"the tars in {survey.root} have no labels, only sentences.")
        if survey.images:
            survey.notes.append(f"Not used: {survey.images:,} image(s) outside the tars.")
        return found


def _find_tars(root: Path) -> tuple[list[str], Skipped]:
    folders, skipped = walk(root)
    paths = tars_in(folders)
    skipped.discard(OTHER_FILES, set(paths))
    skipped.add("images outside tars", *(folder.prefix + file.name for folder in folders for file in folder.images))
    return paths, skipped


def _count_images(root: Path, paths: Sequence[str]) -> int:
    count = 0
    for path in paths:
        try:
            count += sum(len(folder.images) for folder in folders_in_tars(root, [path], None, Skipped())[0])
        except InputError:
            continue
    return count


def sidecars_by_key(folder: Folder) -> dict[str, str]:
    """Find the texts that belong to a sample's only image by its key alone. Maps `image.txt` to such a member."""
    if all(name.count(".") <= 1 for name in (*folder.others, *(file.name for file in folder.images))):
        return {}
    images = [file.name for file in folder.images]
    with_sidecars = sidecars_of(images, folder.others)
    sharing = Counter(name.partition(".")[0] for name in images)
    bare = {name.partition(".")[0]: name for name in images if name not in with_sidecars}
    texts: dict[str, list[str]] = {}
    for name in folder.others:
        if (found := _SAMPLE_TEXT.fullmatch(name)) and found[1] in bare and sharing[found[1]] == 1:
            texts.setdefault(bare[found[1]] + found[2].lower(), []).append(name)
    return {folder.prefix + name: folder.prefix + members[0] for name, members in texts.items() if len(members) == 1}
