"""Recognise how a folder's images are labelled, and write a manifest for it."""

import logging
import os
import re
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path

import yaml
from pydantic import ValidationError

from jtp_dist.data.listing import Listing
from jtp_dist.data.relations import Relations
from jtp_dist.data.sources import KINDS
from jtp_dist.data.sources.base import Survey
from jtp_dist.data.sources.table import tables_in
from jtp_dist.data.walk import walk
from jtp_dist.errors import InputError
from jtp_dist.manifest.settings import Tag
from jtp_dist.manifest.values import absolute
from jtp_dist.storage.decoding import name_as_text

log = logging.getLogger(__name__)

MODEL = "hf://RedRocket/Hydra@cfa9b0a1ffcf2b8df8553be7673210fd60fba23b/models/hydra-3.5.safetensors"

_SHOWN_WHEN_ALL_ARE_SMALL = 10
_BUILT_IN_SHOWN = 20


def manifest_for(folder: Path, model: str = MODEL, built_in: Collection[str] = (), notes: Sequence[str] = ()) -> str:
    """Write a commented manifest with the tags that have enough images, or else with the commonest labels.

    The base's `built_in` tags are left out. `notes` become comments.
    """
    root = absolute(folder, Path.cwd())
    folders, _ = walk(root)
    survey = Survey(root, folders, images=sum(len(found.images) for found in folders))
    if not survey.images:
        raise InputError(f"{root} holds no images. Check the path; its disk may be unmounted.")
    kinds = sorted(KINDS, key=lambda kind: kind.recognition_order)
    sources = next(found for kind in kinds if (found := kind.recognise(survey)))
    listings = [listing for _, listing in sources]
    exhaustive = all(listing.exhaustive for listing in listings)
    # Of several dated exports, the newest sorts last and wins.
    relation_tables = {key: path for key, path in tables_in(survey) if exhaustive and key != "sources"}
    relations = Relations.load(relation_tables.get("aliases"), relation_tables.get("implications"))
    counts = _count_images(listings, relations, exhaustive)
    if not counts:
        raise InputError(
            " ".join([f"{root} has images, but no labels for them.", *survey.notes])
            + " Sort them into folders named after their tags, or add captions or a table."
        )
    in_base = {label: count for label, count in counts.items() if label in built_in}
    counts = {label: count for label, count in counts.items() if label not in in_base}
    tags = [tag for tag, count in counts.items() if _is_enough(*count, drawn=exhaustive)]

    lines = ["# Check it with `jtp-dist plan FILE`, and train with `jtp-dist FILE`."]
    lines += [f"# {_escaped(note)}" for note in (*survey.notes, *notes)]
    lines.append(f"model: {model if re.fullmatch(r'[a-z]+:[a-zA-Z0-9_/@.-]+', model) else _yaml(model)}")
    if Path.cwd().resolve().is_relative_to(root.resolve()):  # The default, beside the manifest, would be in the source.
        lines.append(f"workspace: {_yaml(root.parent / f'{root.name}.workspace')}")
    lines.append("sources:")
    for source, listing in sources:
        lines += [f"  # {_escaped(warning)}" for warning in listing.warnings]
        settings = {"kind": source.kind} | source.model_dump(exclude_unset=True)
        lines.append("  - {" + ", ".join(f"{key}: {_yaml(value)}" for key, value in settings.items()) + "}")
    lines += [f"{key}: {_yaml(path)}" for key, path in relation_tables.items()]
    lines += ["defaults:  # Any setting of a tag.", "  max_epochs: 20"]
    if not counts:
        log.warning("the base has every label built in, so the manifest lists no tags. Name those to train anyway")
    elif not tags:
        tags = list(counts)[:_SHOWN_WHEN_ALL_ARE_SMALL]
        lines += [
            "  # No tag has enough images: each needs about 60 positives and 90 negatives. The commonest are below.",
            "  # Add images, or try with fewer:",
            "  # force: true",
            "  # validation_samples: 5",
        ]
    elif len(tags) < len(counts):
        lines.append(f"# Left out: {len(counts) - len(tags):,} labels with too few positives or negatives.")
    if in_base:
        lines.append(
            f"# Left out: {len(in_base):,} labels that the base has built in, since clients would keep the base's "
            "threshold for them. The commonest end the list."
        )
    lines.append("tags:")
    lines += [f"  - {_yaml(tag)}  # images: {counts[tag][0]:,}" for tag in tags]
    lines += [f"  # - {_yaml(tag)}  # built in; images: {in_base[tag][0]:,}" for tag in list(in_base)[:_BUILT_IN_SHOWN]]
    return "\n".join(lines) + "\n"


def _count_images(listings: list[Listing], relations: Relations, exhaustive: bool) -> dict[str, tuple[int, int]]:
    """Count the positives and possible negatives of each label that can be a tag, the commonest label first."""
    # An image is known by its inode, so links count once, as in the plan. Finding copies would mean reading every file.
    image_labels: dict[tuple[int, int], list[str]] = {}
    negative_pairs: set[tuple[tuple[int, int], str]] = set()
    for listing in listings:
        for entry in listing.entries:
            if entry.labels is not None:
                status = os.stat(f"{listing.root}/{entry.path}")
                image = status.st_dev, status.st_ino
                image_labels.setdefault(image, []).extend(entry.labels)
                negative_pairs.update((image, label) for label in entry.negative_for)
    positives = Counter(label for labels in image_labels.values() for label in relations.expand(labels))
    negatives = Counter(label for _, label in negative_pairs)
    return {
        label: (count, len(image_labels) - count if exhaustive else negatives[label])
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
    """Whether the default split leaves enough images to train on, in a ratio that the sanity limits allow.

    `drawn` says that only a sample of the negatives will be used.
    """
    positives, negatives = (count - max(20, count // 10) for count in (positives, negatives))
    if drawn:
        negatives = min(negatives, 2 * positives)
    return positives + negatives >= 100 and 0.25 * negatives <= positives <= 1.5 * negatives


def _yaml(value: object) -> str:
    """Write a path or a name as a YAML scalar, with quotes where they are needed."""
    text = name_as_text(str(value)) if isinstance(value, Path) else str(value)
    if isinstance(value, Path) and (text.encode() != os.fsencode(value) or "${" in text):
        raise InputError(f"a manifest cannot hold the path {value}. Rename it, or give a link to it with a plain name.")
    # Other YAML readers would take `69` for a number, and `no` for a boolean.
    if re.fullmatch(r"(?!\d)[\w/][\w/.()+-]*", text) and yaml.safe_load(text) == text:
        return text
    return '"' + _escaped(text.replace("\\", "\\\\").replace('"', '\\"')) + '"'


def _escaped(text: str) -> str:
    """Replace unprintable characters with YAML's escapes."""
    return "".join(letter if letter.isprintable() else f"\\U{ord(letter):08x}" for letter in text)
