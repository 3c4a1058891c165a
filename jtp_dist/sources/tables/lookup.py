"""Find the image files that a table's row names, by path, md5 or id."""

import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote

from jtp_dist.sources.walk import IMAGE_SUFFIXES
from jtp_dist.storage.decoding import fold, name_as_text

MD5 = re.compile(r"(?<![0-9a-f])[0-9a-f]{32}(?![0-9a-f])")

_MD5_LENGTH = 32
_NUMBER = re.compile(r"(?<![^\W_])[0-9]+(?![^\W_])")
_ADDRESS = re.compile(r"/|[A-Za-z]:/|[a-z][a-z0-9]*://")  # A path from a root, or a URL.
_UPLOAD = re.compile(r"[0-9a-f]{8}-(.+)")  # Label Studio puts a random number before the name of an uploaded file.
_UNSAFE = re.compile(r"[^-\w.]")


class Ambiguous(Exception):
    """A row fits several different files."""


class Lookup:
    """Finds images among `paths`, which are relative to `root`. Results are indices into `paths`."""

    def __init__(self, root: Path, paths: Sequence[str]) -> None:
        self._paths = [name_as_text(path) for path in paths]
        self._root_names = {fold(name_as_text(folder.name)) for folder in (root, root.resolve())}

    @cached_property
    def _stems(self) -> list[str]:
        return [fold(path.rpartition("/")[2].rpartition(".")[0]) for path in self._paths]

    @cached_property
    def by_stem(self) -> dict[str, list[int]]:
        """The images by lower-case name without suffix. A number is listed with and without its leading zeros."""
        return _index([stem, stem.lstrip("0")] if _is_padded_number(stem) else [stem] for stem in self._stems)

    @cached_property
    def by_inner_md5(self) -> dict[str, list[int]]:
        """The images by an md5 within a longer name, such as `sample-<md5>`."""
        return _index(MD5.findall(stem) if len(stem) > _MD5_LENGTH else () for stem in self._stems)

    @cached_property
    def by_inner_id(self) -> dict[str, list[int]]:
        """The images by the longest number within a longer name, such as `e621_123` or `123_p0`."""
        numbers = (() if stem.isalnum() else _NUMBER.findall(MD5.sub("", stem)) for stem in self._stems)
        found = _index([max(own, key=len).lstrip("0")] if own else () for own in numbers)
        found.pop("", None)
        return found

    def has_md5_in_name(self, index: int) -> bool:
        return bool(MD5.search(self._stems[index]))

    @cached_property
    def _exact(self) -> dict[str, int]:
        return {path: index for index, path in enumerate(self._paths)}

    @cached_property
    def _by_name(self) -> dict[str, list[int]]:
        return _index([fold(path.rpartition("/")[2])] for path in self._paths)

    @cached_property
    def _by_folded_path(self) -> dict[str, list[int]]:
        return _index((path, path.rpartition(".")[0]) for path in map(fold, self._paths))

    def by_path(self, written: str) -> list[int]:
        """Return the one image that a path from a table names, or an empty list. Raise Ambiguous if several fit."""
        if written in self._exact:
            return [self._exact[written]]
        slashed = written.strip().replace("\\", "/")
        name = fold(slashed.rpartition("/")[2])
        named = self._by_name.get(name) or self.by_stem.get(name)
        if not named:
            return []
        parts = [part for part in slashed.split("/") if part not in ("", ".")]
        # A path from another folder or another machine is followed from where it passes a folder with the root's name.
        starts = [index + 1 for index, part in enumerate(parts[:-1]) if fold(part) in self._root_names]
        for start in starts if re.match("/|[A-Za-z]:/", slashed) and starts else [0, *starts]:
            tail = "/".join(parts[start:])
            if tail in self._exact:
                return [self._exact[tail]]
            if found := self._by_folded_path.get(fold(tail)):
                return self._unambiguous(found, written)
        return self._unambiguous(named, written) if len(parts) == 1 else []

    def by_path_with_another_suffix(self, written: str) -> list[int]:
        """Return the one image that differs from a table's path in its suffix alone, or an empty list."""
        stem, _, suffix = written.strip().rpartition(".")
        try:
            return self.by_path(stem) if stem and suffix.lower() in IMAGE_SUFFIXES else []
        except Ambiguous:
            return []

    def by_address(self, written: str) -> list[int]:
        """Return the one image that a URL or another machine's path ends with, or that was uploaded under its name."""
        slashed = written.strip().replace("\\", "/")
        is_address = _ADDRESS.match(slashed)
        if is_address:
            path, _, query = slashed.partition("?")
            slashed = unquote(query[2:] if query.startswith("d=") else path)  # Label Studio serves files as `?d=path`.
        parts = fold(slashed).split("/")
        if is_address and parts[-1] in self._by_name:
            for start in range(len(parts)):
                if found := self._by_folded_path.get("/".join(parts[start:])):
                    return self._unambiguous(found, written)
        upload = _UPLOAD.fullmatch(parts[-1])
        found = upload and (self._by_name.get(parts[-1]) or self._by_safe_name.get(upload[1]))
        return self._unambiguous(found or [], written)

    @cached_property
    def _by_safe_name(self) -> dict[str, list[int]]:
        """The images by name as a web server stores it, with underscores for spaces and without punctuation."""
        return _index([_UNSAFE.sub("", fold(path.rpartition("/")[2]).replace(" ", "_"))] for path in self._paths)

    def _unambiguous(self, found: list[int], written: str) -> list[int]:
        if len(found) > 1:
            first, second = (self._paths[index] for index in found[:2])
            raise Ambiguous(f'"{written}" could be {first} or {second}. Write the whole path as it is on the disk.')
        return found


def _index(keys_of_images: Iterable[Iterable[str]]) -> dict[str, list[int]]:
    found: dict[str, list[int]] = {}
    for index, keys in enumerate(keys_of_images):
        for key in keys:
            found.setdefault(key, []).append(index)
    return found


def _is_padded_number(stem: str) -> bool:
    return stem[:1] == "0" and len(stem) != _MD5_LENGTH and bool(re.fullmatch("0+[1-9][0-9]*", stem))
