"""Recognise how a folder's images are labelled, and write a manifest for it."""

import os
import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import yaml
from pydantic import ValidationError

from jtp_dist.data.listing import Listing
from jtp_dist.data.relations import Relations
from jtp_dist.data.sources import captions, folders, table, tree
from jtp_dist.data.walk import Folder, walk
from jtp_dist.errors import InputError
from jtp_dist.manifest.settings import CaptionsSource, FoldersSource, TableSource, Tag, TreeSource
from jtp_dist.manifest.values import absolute
from jtp_dist.storage.decoding import name_as_text

MODEL = "hf://RedRocket/Hydra/models/hydra-3.5.safetensors"

_TABLE = re.compile(r"\.(csv|tsv|jsonl|ndjson)(\.gz)?$", re.IGNORECASE)
_RELATIONS = {"aliases": "alias", "implications": "implication"}
_SHOWN_WHEN_ALL_ARE_SMALL = 10
_Source = FoldersSource | TreeSource | CaptionsSource | TableSource


@dataclass
class _Layout:
    sources: list[tuple[_Source, Listing]] = field(default_factory=list)
    relations: dict[str, Path] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def manifest_for(folder: Path) -> str:
    """A commented manifest with the tags that have enough images, or else with the commonest ones."""
    root = absolute(folder, Path.cwd())
    layout = _recognise(root)
    exhaustive = all(listing.exhaustive for _, listing in layout.sources)
    counts = _counts(layout, exhaustive)
    if not counts:
        raise InputError(
            " ".join([f"{root} has images, but no labels for them.", *layout.notes])
            + " Sort them into folders named after their tags, or add captions or a table."
        )
    tags = [tag for tag, count in counts.items() if _is_enough(*count, drawn=exhaustive)]

    lines = ["# Check it with `jtp-dist plan FILE`, and train with `jtp-dist FILE`."]
    lines += [f"# {_escaped(note)}" for note in layout.notes]
    lines.append(f"model: {MODEL}")
    if Path.cwd().resolve().is_relative_to(root.resolve()):  # The default, beside the manifest, would be in the source.
        lines.append(f"workspace: {_path(root.parent / f'{root.name}.workspace')}")
    lines.append("sources:")
    for source, listing in layout.sources:
        images = f", images: {_path(listing.root)}" if source.kind == "table" else ""
        lines += [f"  # {_escaped(warning)}" for warning in listing.warnings]
        lines.append(f"  - {{kind: {source.kind}, path: {_path(source.path)}{images}}}")
    lines += [f"{key}: {_path(path)}" for key, path in layout.relations.items()]
    lines += ["defaults:  # Any setting of a tag.", "  max_epochs: 20"]
    if not tags:
        tags = list(counts)[:_SHOWN_WHEN_ALL_ARE_SMALL]
        lines += [
            "  # No tag has enough images: each needs about 60 positives and 90 negatives. The commonest are below.",
            "  # Add images, or try with fewer:",
            "  # force: true",
            "  # validation_samples: 5",
        ]
    elif len(tags) < len(counts):
        lines.append(f"# Left out: {len(counts) - len(tags):,} labels with too few positives or negatives.")
    lines.append("tags:")
    lines += [f"  - {_quoted(tag)}  # images: {counts[tag][0]:,}" for tag in tags]
    return "\n".join(lines) + "\n"


def _recognise(root: Path) -> _Layout:
    found, _ = walk(root)
    layout = _Layout()
    images = sum(len(folder.images) for folder in found)
    if not images:
        raise InputError(f"{root} holds no images. Check the path; its disk may be unmounted.")
    sides = [(place[0], folder) for folder in found if (place := folders.place(folder))]
    if 2 * sum(len(folder.images) for _, folder in sides) >= images:
        above_tags = ["/".join(folder.prefix.split("/")[: tag.count("/")]) for tag, folder in sides]
        sided = FoldersSource(path=root / os.path.commonpath(above_tags))
        layout.sources.append((sided, folders.read(sided, ())))
        return layout
    if {"positive", "negative"} <= {folder.prefix.lower().rstrip("/") for folder in found}:
        raise InputError(f"{root} is one tag's folder. Give the folder above it, {root.parent}.")

    captioned = sum(len(captions.captions_in(folder)) for folder in found) / images
    _add_tables(layout, root, found, as_sources=captioned < 0.5)
    if layout.sources:
        return layout
    # A few notes beside sorted pictures do not make them a captioned set.
    if captioned >= 0.2 or (captioned and len(found[0].images) == images):
        beside = CaptionsSource(path=root)
        layout.sources.append((beside, captions.read(beside, ())))
    else:
        sorted_by_folder = TreeSource(path=root)
        layout.sources.append((sorted_by_folder, tree.read(sorted_by_folder, ())))
    return layout


def _add_tables(layout: _Layout, root: Path, found: list[Folder], as_sources: bool) -> None:
    near_the_top = (folder for folder in found if len(folder.names) <= 1)
    for path in [root / folder.prefix / name for folder in near_the_top for name in folder.others]:
        if not _TABLE.search(path.name):
            continue
        if keys := [key for key, word in _RELATIONS.items() if word in path.name.lower()]:
            layout.relations[keys[0]] = path  # Of dated exports, the newest sorts last.
        elif as_sources:
            _add_table(layout, path, [path.parent, root, *_fullest_subfolders(root, found)])


def _add_table(layout: _Layout, path: Path, image_folders: list[Path]) -> None:
    """Add a table as a source, with the first folder in which its rows find images."""
    faults = []
    for images in dict.fromkeys(image_folders):
        source = TableSource(path=path, images=images)
        try:
            layout.sources.append((source, table.read(source, ())))
            return
        except InputError as fault:
            faults.append(fault)
    layout.notes.append(f"Not used: {faults[0]}")


def _fullest_subfolders(root: Path, found: list[Folder]) -> list[Path]:
    images = Counter[str]()
    for folder in found:
        images[folder.prefix.partition("/")[0]] += len(folder.images)
    return [root / name for name, _ in images.most_common(3)]


def _counts(layout: _Layout, exhaustive: bool) -> dict[str, tuple[int, int]]:
    """The positives and possible negatives of each label that can be a tag, the commonest first."""
    relations = Relations.load(layout.relations.get("aliases"), layout.relations.get("implications"))
    # Links are one image, as they will be in the plan. Copies would take reading every file.
    has: dict[tuple[int, int], list[str]] = {}
    lacks: set[tuple[tuple[int, int], str]] = set()
    for _, listing in layout.sources:
        for entry in listing.entries:
            if entry.labels is not None:
                status = os.stat(f"{listing.root}/{entry.path}")
                image = status.st_dev, status.st_ino
                has.setdefault(image, []).extend(entry.labels)
                lacks.update((image, label) for label in entry.negative_for)
    positives = Counter(label for labels in has.values() for label in relations.expand(labels))
    negatives = Counter(label for _, label in lacks)
    return {
        label: (count, len(has) - count if exhaustive else negatives[label])
        for label, count in sorted(positives.items(), key=lambda item: (-item[1], item[0]))
        if _can_be_a_tag(label)
    }


def _can_be_a_tag(label: str) -> bool:
    try:
        Tag.model_validate({"name": label})
    except ValidationError:
        return False
    return True


def _is_enough(positives: int, negatives: int, drawn: bool) -> bool:
    """Whether the default split leaves enough to train on, in a ratio that the sanity limits allow."""
    positives, negatives = (count - max(20, count // 10) for count in (positives, negatives))
    if drawn:
        negatives = min(negatives, 2 * positives)
    return positives + negatives >= 100 and 0.25 * negatives <= positives <= 1.5 * negatives


def _path(path: Path) -> str:
    text = name_as_text(str(path))
    if text.encode() != os.fsencode(path) or "${" in text:
        raise InputError(f"a manifest cannot hold the path {path}. Rename it, or give a link to it with a plain name.")
    return _quoted(text)


def _quoted(text: str) -> str:
    # Other YAML readers would take 69 or no for something else than text.
    if re.fullmatch(r"(?!\d)[\w/][\w/.()+-]*", text) and yaml.safe_load(text) == text:
        return text
    return '"' + _escaped(text.replace("\\", "\\\\").replace('"', '\\"')) + '"'


def _escaped(text: str) -> str:
    return "".join(letter if letter.isprintable() else f"\\U{ord(letter):08x}" for letter in text)
