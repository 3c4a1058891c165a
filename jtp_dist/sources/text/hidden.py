"""Catch wanted labels that hide inside other labels, because a list was not split as its writer meant."""

import json
import re
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import chain

from jtp_dist.sources.labels import normalise
from jtp_dist.sources.listing import Listing, some_of
from jtp_dist.sources.relations import Relations
from jtp_dist.sources.text import prose

# The share of a label's images in which it must be hidden. Real labels such as `steins;gate` explain a smaller one.
_COMMON = 0.02
_COMMAS_CURE = "If that is several labels, write commas between them."
# The most parts that a hidden label spans, as `dr._who_(series)` spans several.
_LONGEST_SPAN = 4

# Hyphens, apostrophes and full stops within a word (`t-shirt`, `fox's`, `d.va`) are part of the word.
_MARK = re.compile(
    r"""[,;|/\\:#*"`“”«»()\[\]{}<>=~·•—，、；。｜／：！？（）【】]+|[.!?+']+(?![^\W_])|(?<![^\W_])['+]+|_[-&]+_|^-_"""
    r"|(?<=[^\W\d_])\+|_(?=0\.\d+$)"  # `fox+snow` and `fox_0.93`, but not `6+girls`.
)
# `bow_(weapon)` is neither a bow nor a weapon. `fox_(0.93)` and `hat_(fox:1.2)` have no such qualifier.
_QUALIFIER = re.compile(r"(?<=[^\W_])_\((?!0\.\d+\)|[\d.]+%)[^(),;|]+(?<!:\d\.\d)(?<!:\d\.\d\d)\)")
_SEPARATORS = ",;|/\\#>·•，、；｜／"
_PHRASE = re.compile(r"(?:^|_)an?_")  # As in `photo_of_a_fox`. Many real labels have "the".
_WORD = re.compile(r"(?:\w++|(?<=[^\W_])-)*+")


def catch_hidden_labels(listing: Listing, wanted: Collection[str], relations: Relations) -> None:
    """Where a wanted label is often hidden, warn, and mark those images as unknown for the label.

    `wanted` holds the canonical labels that the manifest names or its rules match. Those are never taken apart.
    """
    wanted = frozenset(wanted)
    counts = Counter(chain.from_iterable(entry.labels or () for entry in listing.entries))
    unsplit = _unsplit_lists(listing, counts, wanted)
    hiding = {
        label: inner
        for label in counts
        if (parts := [*_parts(label), *unsplit.get(label, ())])
        and relations.canonical(label) not in wanted
        and (inner := relations.expand(parts) & wanted)
    }
    if not hiding or not listing.exhaustive:
        return

    images: dict[str, list[int]] = {}
    for index, entry in enumerate(listing.entries):
        if entry.labels and (outer := hiding.keys() & entry.labels):
            for label in frozenset[str]().union(*(hiding[label] for label in outer)) - relations.expand(entry.labels):
                images.setdefault(label, []).append(index)
    in_the_open = Counter[str]()
    for label, count in counts.items():
        for implied in relations.expand([label]) & wanted:
            in_the_open[implied] += count
    common = sorted(
        (label for label, found in images.items() if len(found) >= _COMMON * (len(found) + in_the_open[label])),
        key=lambda label: (-len(images[label]), label),
    )
    unknown: dict[int, list[str]] = {}
    for label in common:
        for index in images[label]:
            unknown.setdefault(index, []).append(label)
    for index, labels in unknown.items():
        entry = listing.entries[index]
        listing.entries[index] = entry._replace(unknown=(*entry.unknown, *labels))
    if common:
        entry = listing.entries[images[common[0]][0]]
        example = next(label for label in entry.labels or () if common[0] in hiding.get(label, ()))
        names = some_of([f'"{label}"' for label in common])
        listing.warnings.append(
            f"{listing.root}: {len(unknown):,} image(s) have {names} only inside another label, such as "
            f'"{example[:200]}" for {entry.path}, so they are neither positives nor negatives. '
            + (_COMMAS_CURE if example in unsplit else _cure(example, listing))
            + ' If it is another thing, list it under the tag\'s "hard_negatives".'
        )


def _unsplit_lists(listing: Listing, counts: Counter[str], wanted: Collection[str]) -> dict[str, set[str]]:
    """Find the lists that lack their commas, such as `fox snow`, and return the labels within each.

    Unlike `fox tail`, such a label never stands beside another. Unlike `flying fox`, it holds two separate labels.
    """
    if "," not in listing.separators or not listing.example or len(listing.example.labels) < 2:
        return {}
    alone = Counter(entry.labels[0] for entry in listing.entries if entry.labels and len(entry.labels) == 1)
    found = {}
    for label in (label for label, count in alone.items() if count == counts[label]):
        words = label.split("_")
        spans = {
            (start, end): span
            for start in range(len(words))
            for end in range(start + 1, min(start + _LONGEST_SPAN, len(words)) + 1)
            if (span := "_".join(words[start:end])) in counts or span in wanted
        }
        if spans and min(end for _, end in spans) <= max(start for start, _ in spans):
            found[label] = set(spans.values())
    return found


def _parts(label: str) -> Iterator[str]:
    """Yield the things that a phrase names, and the stretches of a label between punctuation and the label's ends."""
    if _PHRASE.search(label):
        yield from prose.things_named(label.rstrip(".!?").split("_"))
    if _WORD.fullmatch(label):
        return
    masked = _QUALIFIER.sub(lambda found: "x" * len(found[0]), label)
    marks = [found.span() for found in _MARK.finditer(masked)]
    starts = [0, *(end for _, end in marks)]
    ends = [*(start for start, _ in marks), len(label)]
    for number, start in enumerate(starts if marks else ()):
        for end in ends[number : number + _LONGEST_SPAN]:
            yield normalise(label[start:end].strip("_"))


def _cure(example: str, listing: Listing) -> str:
    mark = next((letter for letter in example if letter in _SEPARATORS), None)
    if mark is None or listing.example is None:  # Folder names and headers have no separator.
        return 'If that label means the tag, list both under the tag\'s "positive".'
    # A source whose example is one label has shown no separator that would have to stay.
    marks = [*dict.fromkeys([*listing.separators, mark])] if len(listing.example.labels) > 1 else [mark]
    setting = json.dumps(marks if len(marks) > 1 else mark, ensure_ascii=False)
    return f'If "{mark}" separates labels, add `separator: {setting}` to the source.'
