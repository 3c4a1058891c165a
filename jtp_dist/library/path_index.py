"""Find an image of any source by a path that a person wrote into a table."""

import os
from collections.abc import Iterable
from functools import cache, cached_property
from pathlib import Path

import numpy as np

from jtp_dist.sources.tables.lookup import Ambiguous, Lookup
from jtp_dist.storage.decoding import name_as_text


class PathIndex:
    """Each source is a root, the paths within it, and their hashes as uint8 [paths, 16]."""

    def __init__(self, sources: Iterable[tuple[Path, Iterable[str], np.ndarray]]) -> None:
        self._sources = [_Source(*source) for source in sources]
        self._real_folder = cache(os.path.realpath)

    def __call__(self, folder: Path, written: str) -> str | None:
        """The hash of the image that a table in `folder` means. Raises Ambiguous if several fit.

        A path that leads from there to a source or to a file means that place. Any other is read as a source's own
        table would be: relative to the images, or from another machine.
        """
        slashed = written.replace("\\", "/")
        file = os.path.normpath(os.path.join(folder, slashed))
        within = self._within_sources(file)
        if not within:
            parent, name = os.path.split(file)
            within = self._within_sources(os.path.join(self._real_folder(parent), name))
        for source, path in within:
            if image := source.at(path):
                return image
        if "/" in slashed and any(source.has_folder(path) for source, path in within):
            return None  # The image has gone, and one of its name elsewhere is another image.
        if not within and os.path.lexists(file):
            return None
        found = {image: source for source in self._sources if (image := source.named(written))}
        if len(found) > 1:
            first, second, *_ = (source.root for source in found.values())
            raise Ambiguous(f'"{written}" could be in {first} or in {second}. Write the whole path.')
        return next(iter(found), None)

    def _within_sources(self, file: str) -> list[tuple["_Source", str]]:
        return [(own, file[len(root) :]) for own in self._sources for root in own.prefixes if file.startswith(root)]


class _Source:
    def __init__(self, root: Path, paths: Iterable[str], hashes: np.ndarray) -> None:
        self.root = root
        self.prefixes = {os.path.join(folder, "") for folder in (root, root.resolve())}
        self._joined = "\0".join(paths)  # Most runs never ask for a path, so until then they are kept as one string.
        self._hashes = hashes

    @cached_property
    def _paths(self) -> list[str]:
        return self._joined.split("\0") if self._joined else []

    @cached_property
    def _lookup(self) -> Lookup:
        return Lookup(self.root, self._paths)

    def has_folder(self, path: str) -> bool:
        """Whether the source has the first folder of `path`, if that has any."""
        first, slash, _ = path.partition("/")
        return not slash or os.path.lexists(os.path.join(self.root, first))

    def at(self, path: str) -> str | None:
        """The image at this very path, in any system's spelling."""
        found = self._lookup.by_path(name_as_text(path))
        return self._hash([row for row in found if self._paths[row].count("/") == path.count("/")])

    def named(self, written: str) -> str | None:
        return self._hash(self._lookup.by_path(written) or self._lookup.by_address(written))

    def _hash(self, rows: list[int]) -> str | None:
        return self._hashes[rows[0]].tobytes().hex() if rows else None
