"""Label images from the files beside them: captions, Hydrus's `.tags.txt`, JSON and XMP."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from jtp_dist.errors import InputError
from jtp_dist.runtime import stop
from jtp_dist.sources import nested, xmp
from jtp_dist.sources.base import TextSource, is_many
from jtp_dist.sources.listing import Listing, some_of
from jtp_dist.sources.nested import Written
from jtp_dist.sources.text.pieces import OtherReading
from jtp_dist.sources.text.reader import LabelReader
from jtp_dist.sources.walk import OTHER_FILES
from jtp_dist.storage import decoding

MAX_BYTES = 2**20

# An image has at most one sidecar of each group, the first that exists. kohya keeps sentences in `.caption`.
# darktable's `a.jpg.xmp` may lie beside Lightroom's `a.xmp`.
_SUFFIXES = ((".txt", ".caption"), (".tags.txt",), (".json", ".tags.json"), (".xmp",), (".xmp",))
CAPTION_FILE = "caption file"  # A kind of list.
# A few words are too short to tell these code pages apart.
_CODE_PAGES = (*(f"cp{n}" for n in (874, 932, 949, *range(1250, 1258))), "big5hkscs", "euc_jp", "gb18030", "koi8-r")


def is_sidecar(name: str) -> bool:
    return name.lower().endswith((".txt", ".caption", ".json", ".xmp"))


def is_caption(name: str) -> bool:
    """Whether a sidecar is the plain caption that trainers read."""
    return name.lower().endswith(_SUFFIXES[0]) and not name.lower().endswith(".tags.txt")


def sidecars_of(images: Iterable[str], others: Iterable[str]) -> dict[str, tuple[str, ...]]:
    """Map each image that has sidecars among `others` to them, its caption first. Both may be names or paths."""
    images = list(images)
    names = set(filter(is_sidecar, others))
    found: dict[str, tuple[str, ...]] = {}
    for suffixes in _SUFFIXES:
        candidates = {name: name for name in names if name.lower().endswith(suffixes)}
        own = dict(_claims(images, candidates, suffixes, str))
        # Other spellings come second, so that `A.png` does not take the caption of `a.png`.
        unclaimed = {_folded(name): name for name in sorted(candidates.keys() - own.values())}
        own |= _claims([image for image in images if image not in own], unclaimed, suffixes, _folded)
        names.difference_update(own.values())
        for image, name in own.items():
            found[image] = (*found.get(image, ()), name)
    return found


def _claims(
    images: list[str], candidates: dict[str, str], suffixes: Sequence[str], spell: Callable[[str], str]
) -> Iterator[tuple[str, str]]:
    for image in images if candidates else ():
        whole = spell(image)
        stem = whole.rpartition(".")[0]
        for suffix in suffixes:
            if name := candidates.get(whole + suffix) or candidates.get(stem + suffix):
                yield image, name
                break


def _folded(path: str) -> str:
    folder, slash, name = path.rpartition("/")
    return folder + slash + decoding.fold(decoding.name_as_text(name))


def label_from_sidecars(
    listing: Listing,
    others: Iterable[str],
    source: TextSource,
    tag_names: Sequence[str],
    read: Callable[[str], bytes] | None = None,
    owned: Mapping[str, bytes | None] | None = None,
) -> None:
    """Give each entry the labels of its sidecars, which are among the paths `others`.

    `read` replaces the disk. `owned` replaces the content of the captions that hold tags which `predict` wrote.
    """
    root = listing.root
    others = list(others)
    sidecars = sidecars_of((entry.path for entry in listing.entries), others)
    if not sidecars:
        raise InputError(
            f"no image in {root} has a caption, such as img.txt, img.caption, img.jpg.json or img.xmp. "
            'Add them, or use another "kind" of source.'
        )
    files = _SidecarFiles(listing, source.encoding, read, owned or {})
    for entry in listing.entries:
        stop.check()
        files.add(sidecars.get(entry.path, ()))
    files.finish()

    reader = LabelReader(listing, source, tag_names)
    for kind, lists in files.lists.items():  # Each tool has its own style.
        reader.add(lists, kind)
    for index, entry in enumerate(listing.entries):
        stop.check()
        own = sidecars.get(entry.path, ())
        said = reader.labels(*own)
        for path in own:
            if path in files.other_readings:
                said = said._replace(unknown=said.unknown + files.other_readings[path])
            if path in files.families:
                entry = entry._replace(post=files.families[path][0], parent=files.families[path][1])
        listing.entries[index] = entry.saying(said)
    reader.finish(root)
    listing.skipped.discard(OTHER_FILES, files.used)
    _warn_of_strays(listing, sidecars, others)


def _warn_of_strays(listing: Listing, sidecars: dict[str, tuple[str, ...]], others: list[str]) -> None:
    """Warn if images without a sidecar and sidecars without an image suggest that the two are named differently."""
    bare = [entry.path for entry in listing.entries if entry.path not in sidecars]
    if is_many(len(bare), len(listing.entries)):
        stems = {image.rpartition(".")[0] for image in sidecars}
        strays = [path for path in others if is_sidecar(path) and not _extends(path, stems)]
        if is_many(len(strays), len(listing.entries)):
            listing.warnings.append(
                f"{listing.root}: {len(bare):,} images have no caption, such as {bare[0]}, and {len(strays):,} "
                f"captions have no image, such as {strays[0]}. Name each caption after its image."
            )


def _extends(path: str, stems: set[str]) -> bool:
    return any(path.rsplit(".", count)[0] in stems for count in (1, 2, 3))


def _other_readings(text: str, encoding: str) -> tuple[str, ...]:
    """Return what a text's pieces outside ASCII would say in the other code pages, for the net."""
    pieces = [piece.strip() for piece in text.replace("\n", ",").split(",") if not piece.isascii()]
    stored = ", ".join(pieces).encode(encoding, "replace")
    readings = {stored.decode(codec, "replace") for codec in _CODE_PAGES} - {", ".join(pieces)}
    return tuple(OtherReading(reading) for reading in sorted(readings) if "\ufffd" not in reading)


class _SidecarFiles:
    """Reads sidecars, and collects their lists and what the user should know about the files."""

    def __init__(
        self,
        listing: Listing,
        encoding: str | None,
        read: Callable[[str], bytes] | None,
        owned: Mapping[str, bytes | None],
    ) -> None:
        self._listing = listing
        self._owned = owned
        self._encoding = encoding
        self._read = read
        self._faults: list[str] = []
        self._unexpected: dict[str, list[str]] = {}  # Paths by encoding.
        self._without_labels: dict[str, Any] = {}  # The first JSON that has no labels.
        self.lists: dict[str, dict[str, Written]] = {}  # By the kind of file or the JSON's key, and then by path.
        self.other_readings: dict[str, tuple[str, ...]] = {}  # Of each file whose code page was guessed.
        self.used: set[str] = set()
        self.families: dict[str, tuple[str | None, str | None]] = {}  # By path, a post's id and its parent's.

    def add(self, paths: Sequence[str]) -> None:
        """Read one image's sidecars."""
        for path in paths:
            if path in self.used:
                continue
            try:
                text = self._text(path)
                if path.lower().endswith(".json"):
                    self._add_json(path, text, has_caption=is_caption(paths[0]))
                elif path.lower().endswith(".xmp"):
                    self._add_list("XMP", path, xmp.keywords(text, f"{self._listing.root}/{path}"))
                else:
                    self._add_list(CAPTION_FILE if is_caption(path) else ".tags.txt", path, text.strip())
            except decoding.NotText as fault:
                self._faults.append(str(fault))

    def _add_list(self, kind: str, path: str, written: Written) -> None:
        self.used.add(path)
        if written:
            self.lists.setdefault(kind, {})[path] = written

    def finish(self) -> None:
        """Refuse a source without any label, and warn of unusable files and unexpected encodings."""
        root = self._listing.root
        if not self.lists:
            for path, document in self._without_labels.items():
                keys = ", ".join(list(document)[:12]) if isinstance(document, dict) else ""
                raise InputError(
                    f'{root}/{path} has no labels under a key such as "tags" or "caption", and neither has any other '
                    f"sidecar. Its keys are: {keys[:200] or 'none'}. Export or download them again with their tags."
                )
            raise InputError(
                self._faults[0]
                if self._faults
                else f"every caption in {root} is empty, or has no keywords. Write or export them again."
            )
        if self._faults:
            self._listing.warnings.append(
                f"{len(self._faults):,} unusable caption(s) give no labels: {self._faults[0]}"
            )
        for found, names in self._unexpected.items():
            what = f"{root}: {some_of(names)}"
            self._listing.warnings.append(
                f'{what}: read as {found}, and not as the source\'s "encoding". '
                "If that is wrong, save the text as UTF-8."
                if self._encoding
                else decoding.encoding_warning(what, found)
            )

    def _text(self, path: str) -> str:
        where = f"{self._listing.root}/{path}"
        if path in self._owned:
            text, encoding = decoding.decode(self._owned[path] or b"", where, self._encoding)
        elif self._read:
            text, encoding = decoding.decode(self._read(path), where, self._encoding)
        else:
            limit = xmp.MAX_BYTES if path.lower().endswith(".xmp") else MAX_BYTES
            text, encoding = decoding.read_text(where, limit, self._encoding)
        if not self._encoding and not encoding.startswith("utf"):
            self.other_readings[path] = _other_readings(text, encoding)
        if encoding != (self._encoding or "utf-8") and not (encoding == "utf-8" and text.isascii()):
            self._unexpected.setdefault(encoding, []).append(path)
        return text

    def _add_json(self, path: str, text: str, has_caption: bool) -> None:
        try:
            document = json.loads(text)
            lists = nested.in_record(document, with_caption=not has_caption)
        except (ValueError, RecursionError) as error:
            cause = error.msg if isinstance(error, json.JSONDecodeError) else str(error)[:200].rstrip(".")
            raise decoding.NotText(f"{self._listing.root}/{path} is not valid JSON ({cause}).") from None
        for key, written in lists.items():
            self._add_list(key, path, written)
        if not lists and not self._without_labels:
            self._without_labels[path] = document
        post, parent = (own and f"{self._listing.root}#{own}" for own in nested.family_in(document))
        if post or parent:
            self.families[path] = post, parent
