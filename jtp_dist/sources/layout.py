"""Recognise how a folder's images are labelled, and say which metadata is passed over."""

import re
from dataclasses import dataclass
from pathlib import Path

from jtp_dist.errors import InputError
from jtp_dist.sources import KINDS
from jtp_dist.sources.base import Recognised, Survey
from jtp_dist.sources.captions import CaptionsSource, ReadOwned
from jtp_dist.sources.categories import lists_tags
from jtp_dist.sources.labels import normalise
from jtp_dist.sources.listing import some_of
from jtp_dist.sources.table import tables_in
from jtp_dist.sources.tree import TreeSource
from jtp_dist.sources.walk import OTHER_FILES, walk

# Folders that divide a data set, and say nothing of what its images show.
STRUCTURE = re.compile(r"data(set)?s?|train(ing)?|test(ing)?|val(id|idation)?|images?|imgs?|pictures|originals?")

_BUCKET = re.compile(r"\d+(px)?|[0-9a-f]{2}")  # As dumps spread their files: by id, or by the start of the md5.
_METADATA = re.compile(
    r"\.(txt|caption|csv|tsv|json|jsonl|ndjson|parquet|arrow|feather|xlsx?|ods|db|sqlite3?|xmp|xml)(\.(gz|xz|zst|bz2))?$",
    re.IGNORECASE,
)
_NOT_METADATA = re.compile(r"(readme|licen[cs]e|requirements)\b|.*\.corrections\.csv$", re.IGNORECASE)
_RELATION_WORDS = {"aliases": "alias", "implications": "implication"}


@dataclass(frozen=True)
class Layout:
    sources: Recognised
    relation_tables: dict[str, Path]  # By the manifest's key.
    tag_table: Path | None  # A booru's list of its tags, with their categories.
    notes: list[str]


def recognise(root: Path, kind: str | None = None, read_owned: ReadOwned | None = None) -> Layout:
    """Find the sources in `root`. `kind` names the only kind to try."""
    folders, _ = walk(root)
    owned = read_owned(CaptionsSource(path=root), folders) if read_owned else {}
    for prefix, _, others in folders:  # The captions that `predict` created are no sign of a captioned set.
        others[:] = [name for name in others if owned.get(prefix + name, b"") is not None]
    survey = Survey(root, folders, images=sum(len(found.images) for found in folders), kind=kind, owned=owned)
    tables = sorted(tables_in(survey), key=lambda path: path.name)
    # Of several dated exports, the newest sorts last and wins.
    relation_tables = {
        key: path for path in tables for key, word in _RELATION_WORDS.items() if word in path.name.lower()
    }
    tag_table = next((path for path in reversed(tables) if lists_tags(path)), None)
    survey.used.update(relation_tables.values(), filter(None, [tag_table]))

    kinds = sorted(KINDS, key=lambda each: each.recognition_order)
    tried = [each for each in kinds if kind in (None, each.model_fields["kind"].default)]
    sources = next((found for each in tried if (found := each.recognise(survey))), [])
    if not all(listing.exhaustive for _, listing in sources):
        survey.used.difference_update(relation_tables.values())
        relation_tables = {}
    notes = survey.notes + _passed_over(survey, sources)
    if not sources and not survey.images:
        raise InputError(f"{root} holds no images. Check the path; its disk may be unmounted.")
    if not sources:
        raise InputError(" ".join([f'{root} holds no source of the kind "{kind}".', *survey.unread[:1], *notes]))
    if isinstance(sources[0][0], TreeSource) and not kind:
        _refuse_a_guess(survey, notes)
    return Layout(sources, relation_tables, tag_table, notes)


def _refuse_a_guess(survey: Survey, notes: list[str]) -> None:
    """Any folder of images can be read as a tree. Refuse to where the labels are likely elsewhere."""
    names = {normalise(name) for folder in survey.folders if folder.images for name in folder.names}
    if not names:
        return
    is_padded = any(re.match(r"0\w", name) for name in names)  # `0` to `9` may be classes, and `0000` is a bucket.
    if survey.unread:
        cause = f"its metadata gives no labels: {survey.unread[0]}"
    elif "gallery-dl" in {*names, *survey.root.parts[-2:]}:
        cause = "gallery-dl names its folders after searches. Download the tags with --write-metadata."
    elif all(map(STRUCTURE.fullmatch, names)) or ((notes or is_padded) and all(map(_says_nothing, names))):
        cause = " ".join([f"their names, such as {min(names)}, are no labels.", *notes])
    else:
        return
    raise InputError(
        f"{survey.root} has images in folders, but {cause} "
        "Give the folder that holds both images and labels, or add --kind tree to take the folders' names for tags."
    )


def _says_nothing(name: str) -> bool:
    return bool(STRUCTURE.fullmatch(name) or _BUCKET.fullmatch(name))


def _passed_over(survey: Survey, sources: Recognised) -> list[str]:
    """Return a note on each kind of metadata that no source reads."""
    if any(source.kind == "captions" for source, _ in sources):  # It has taken its sidecars out of what it skips.
        others = [listing.root / name for _, listing in sources for name in listing.skipped.names(OTHER_FILES)]
    else:
        others = [survey.root / folder.prefix / name for folder in survey.folders for name in folder.others]
    by_suffix: dict[str, list[str]] = {}
    for path in others:
        if (found := _METADATA.search(path.name)) and path not in survey.used and not _NOT_METADATA.match(path.name):
            by_suffix.setdefault(found[0].lower(), []).append(str(path.relative_to(survey.root)))
    return [f"Not read for labels: {some_of(names)}." for names in by_suffix.values()]
