"""Write a manifest for a folder: its sources, and the tags that have enough images."""

import glob
import logging
import os
import re
import tempfile
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path

import yaml
from pydantic import ValidationError

from jtp_dist.errors import InputError
from jtp_dist.library.hashes import Hashes
from jtp_dist.library.written.reader import OwnedCaptions
from jtp_dist.manifest.settings import Tag
from jtp_dist.manifest.values import absolute
from jtp_dist.sources import layout
from jtp_dist.sources.categories import read_categories
from jtp_dist.sources.listing import Listing
from jtp_dist.sources.relations import Relations
from jtp_dist.storage.decoding import name_as_text

log = logging.getLogger(__name__)

MODEL = "hf://RedRocket/Hydra@cfa9b0a1ffcf2b8df8553be7673210fd60fba23b/models/hydra-3.5.safetensors"
MIN_IMAGES = 60  # The fewest positives that the default split and the sanity limits accept.
MOST_TAGS_LISTED = 30  # More are written as a rule.

_SHOWN_WHEN_ALL_ARE_SMALL = 10
_BUILT_IN_SHOWN = 20
_PLAIN = r"([a-z]+:)?(?!\d)[\w/][\w/.()+@-]*"


def manifest_for(
    folder: Path,
    model: str = MODEL,
    built_in: Collection[str] = (),
    notes: Sequence[str] = (),
    min_images: int | None = None,
    kind: str | None = None,
) -> str:
    """Write a commented manifest with the tags that have enough images, or else with the commonest labels.

    The base's `built_in` tags are left out. `notes` become comments. `kind` is the only kind of source to try.
    """
    root = absolute(folder, Path.cwd())
    with tempfile.TemporaryDirectory() as scratch:  # There is no workspace yet.
        found = layout.recognise(root, kind, OwnedCaptions(Path(scratch, "written"), Hashes(Path(scratch, "hashes"))))
    listings = [listing for _, listing in found.sources]
    exhaustive = all(listing.exhaustive for listing in listings)
    relations = Relations.load(found.relation_tables.get("aliases"), found.relation_tables.get("implications"))
    counts = _count_images(listings, relations, exhaustive)
    if not counts:
        raise InputError(
            " ".join([f"{root} has images, but no labels for them.", *found.notes])
            + " Sort them into folders named after their tags, or add captions or a table."
        )
    for note in (*found.notes, *(warning for listing in listings for warning in listing.warnings)):
        log.warning("%s", note)

    lines = ["# Check it with `jtp-dist plan FILE`, and train with `jtp-dist FILE`."]
    lines += [_comment(note) for note in (*found.notes, *notes)]
    lines.append(f"model: {_yaml(model)}")
    if Path.cwd().resolve().is_relative_to(root.resolve()):  # The default, beside the manifest, would be in the source.
        lines.append(f"workspace: {_yaml(root.parent / f'{root.name}.workspace')}")
    lines.append("sources:")
    for source, listing in found.sources:
        lines += [f"  {_comment(warning)}" for warning in listing.warnings]
        lines.append(f"  - {_yaml({'kind': source.kind} | source.model_dump(exclude_unset=True) | _style(listing))}")
    lines += [f"{key}: {_yaml(path)}" for key, path in found.relation_tables.items()]
    lines += ["defaults:  # Any setting of a tag.", "  retrain_after: 0.01"]
    return "\n".join(lines + _tag_lines(found, counts, relations, built_in, min_images)) + "\n"


def _style(listing: Listing) -> dict[str, str | list[str]]:
    """The settings for the guessed style. They hold for a whole source, so with several styles `plan` keeps them."""
    styles = set(listing.styles.values())
    return styles.pop().settings() if len(styles) == 1 else {}


def _tag_lines(
    found: layout.Layout,
    counts: dict[str, tuple[int, int]],
    relations: Relations,
    built_in: Collection[str],
    min_images: int | None,
) -> list[str]:
    """Return the manifest's last lines: the end of `defaults`, and `tags` as a list or as a rule."""
    source, listing = found.sources[0]
    in_base = [label for label in counts if label in built_in]
    structure = {label for label in counts if source.kind == "tree" and layout.STRUCTURE.fullmatch(label)}
    labels = [
        label for label in counts if label not in built_in and (label not in structure or structure == set(counts))
    ]
    least = min_images or MIN_IMAGES
    common = {label for label in counts if counts[label][0] >= least and label not in built_in}
    # Someone who asks for tags with fewer images than the limits allow has to force them anyway.
    tags = [
        label
        for label in labels
        if label in common
        and (counts[label][1] if least < MIN_IMAGES else _is_enough(*counts[label], listing.exhaustive))
    ]
    lines = []
    if not labels:
        log.warning("the base has every label built in, so the manifest lists no tags. Name those to train anyway")
    elif not tags:
        tags = labels[:_SHOWN_WHEN_ALL_ARE_SMALL]
        need = f"{least:,} positives and about 90 negatives" if least >= MIN_IMAGES else f"{least:,} positives"
        lines.append(f"  # No tag has enough images: each needs {need}. The commonest are below.")
    if not all(_is_enough(*counts[tag], listing.exhaustive) for tag in tags):
        lines += [
            "  # Tags with under 60 positives or 90 negatives are refused. Add images, or try with fewer:",
            "  # force: true",
            "  # validation_samples: 5",
        ]
    if len(tags) < len(labels):
        lines.append(f"# Left out: {len(labels) - len(tags):,} label(s) with too few positives or negatives.")
    if in_base:
        lines.append(
            f"# Left out: {len(in_base):,} label(s) that the base has built in, since clients would keep the base's "
            "threshold for them. The commonest end the list."
        )

    by_rule = len(tags) > MOST_TAGS_LISTED
    if by_rule and found.tag_table:
        lines.append(f"categories: {_yaml(found.tag_table)}")
    lines.append("tags:")
    if by_rule:
        rule = {
            "match": "*",
            "min_images": least,
            "exclude": [glob.escape(label) for label in sorted(common - set(tags))],
        }
        lines.append(f"  # {len(tags):,} tags today. A label that reaches min_images gets a head on the next run.")
        lines.append(f"  - {_yaml({key: value for key, value in rule.items() if value})}")
    else:
        categories = read_categories(found.tag_table, set(tags))
        for tag in tags:
            implies = [label for label in relations.implied_by(tag) if _can_be_a_tag(label)]
            own = {key: value for key, value in {"category": categories.get(tag), "implies": implies}.items() if value}
            lines.append(f"  - {_yaml({'name': tag} | own if own else tag)}  # images: {counts[tag][0]:,}")
    return lines + [f"  # - {_yaml(tag)}  # built in; images: {counts[tag][0]:,}" for tag in in_base[:_BUILT_IN_SHOWN]]


def _count_images(listings: list[Listing], relations: Relations, exhaustive: bool) -> dict[str, tuple[int, int]]:
    """Count the positives and possible negatives of each label that can be a tag, the commonest label first."""
    # An image is known by its inode, so links count once, as in the plan. Finding copies would mean reading every file.
    image_labels: dict[object, tuple[str, ...]] = {}
    negative_pairs: set[tuple[object, str]] = set()
    for listing in listings:
        for entry in listing.entries:
            if entry.labels is not None:
                image = _identity(f"{listing.root}/{entry.path}")
                image_labels[image] = image_labels.get(image, ()) + entry.labels
                negative_pairs.update((image, label) for label in entry.negative_for)
    positives = Counter(label for labels in image_labels.values() for label in relations.expand(labels))
    negatives = Counter(label for _, label in negative_pairs)
    return {
        label: (count, len(image_labels) - count if exhaustive else negatives[label])
        for label, count in sorted(positives.items(), key=lambda item: (-item[1], item[0]))
        if _can_be_a_tag(label)
    }


def _identity(path: str) -> object:
    try:
        status = os.stat(path)
    except NotADirectoryError:  # The image is a member of a tar.
        return path
    return status.st_dev, status.st_ino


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


class _Dumper(yaml.SafeDumper):
    def represent_text(self, value: str | Path) -> yaml.ScalarNode:
        """Anything but a plain word is quoted, since the manifest's reader takes some bare text for a slip."""
        text = name_as_text(str(value)) if isinstance(value, Path) else value
        if isinstance(value, Path) and (text.encode() != os.fsencode(value) or "${" in text):
            raise InputError(f"a manifest cannot hold the path {value}. Rename it, or link to it by a plain name.")
        return self.represent_scalar("tag:yaml.org,2002:str", text, None if re.fullmatch(_PLAIN, text) else '"')


_Dumper.add_representer(str, _Dumper.represent_text)
_Dumper.add_multi_representer(Path, _Dumper.represent_text)


def _yaml(value: object) -> str:
    """Write a value on one line. The lines are joined by hand, because PyYAML writes no comments."""
    plain = "\\u" not in repr(value)  # Otherwise it has a character that must be escaped.
    text = yaml.dump(value, None, _Dumper, default_flow_style=True, sort_keys=False, width=2**30, allow_unicode=plain)
    return text.removesuffix("\n...\n").removesuffix("\n")


def _comment(text: str) -> str:
    return f"# {text if text.isprintable() else ascii(text)}"
