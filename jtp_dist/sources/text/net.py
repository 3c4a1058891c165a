"""The net under all readers: an image that has a tag only inside other text is unknown for it, and never its negative.

It knows no language. It compares words, and in scripts whose words do not stand alone, letters.
"""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from jtp_dist.sources.base import is_many
from jtp_dist.sources.listing import Entry, Listing, Style, some_of
from jtp_dist.sources.relations import Relations
from jtp_dist.sources.text import prose
from jtp_dist.sources.text.pieces import Sentence, Unclear
from jtp_dist.storage.decoding import fold

SEVERAL = 3  # Images on which a source must use a piece, for it to be an established label.

_ATTACHED = prose.UNSPACED + "\u0590-\u06ff\uac00-\ud7af"  # Hebrew, Arabic and Korean attach their particles.
_TOKEN = re.compile(rf"[{_ATTACHED}]|[^\W_{_ATTACHED}]+|[^\s_\\-]")
_SEPARATORS = ",;|/\\>#+&·•，、；｜／"
_AS_SPACES = str.maketrans(dict.fromkeys(_SEPARATORS, " "))
_SHORT_WORD = 3  # Letters, as articles have. An ending, as in `foxes`, is shorter.
_MOST_EXAMPLES = 3
_LONGEST_QUOTE = 200  # Characters.
_CAUGHT = "images that may have a tag"
_IF_ANOTHER_THING = 'If it is another thing, list it under the tag\'s "hard_negatives".'

Tokens = tuple[str, ...]


class _Catch(NamedTuple):
    path: str
    tag: str
    text: str

    def __str__(self) -> str:
        return f'{self.path} has "{self.tag}" in "{self.text[:_LONGEST_QUOTE]}"'


class _Finder:
    """Finds the wanted labels within a text, also by their aliases and by the labels that imply them."""

    def __init__(self, wanted: frozenset[str], relations: Relations) -> None:
        self._tags = defaultdict[Tokens, set[str]](set)
        self._lengths = defaultdict[str, set[int]](set)  # By the first token.
        for label in wanted | relations.labels:
            if (tags := relations.expand([label]) & wanted) and (tokens := tuple(_TOKEN.findall(label))):
                self._tags[tokens] |= tags
                self._lengths[tokens[0]].add(len(tokens))

    def find(self, text: str) -> Iterator[tuple[set[str], Tokens, int, int]]:
        """Yield the tags at each place that names any, with the text's tokens and the place's start and end."""
        tokens = tuple(_TOKEN.findall(fold(text)))
        has_endings = isinstance(text, Sentence) or (len(tokens) > prose.LONG and not isinstance(text, Unclear))
        for start, first in enumerate(tokens):
            for length in self._lengths.get(first, ()):
                if tags := self._tags.get(tokens[start : start + length]):
                    yield tags, tokens, start, start + length
            for stem in (first[:-1], first[:-2]) if has_endings and len(first) > _SHORT_WORD else ():
                for before in range(min(start, 2) + 1) if len(stem) >= _SHORT_WORD else ():
                    if tags := self._tags.get((*tokens[start - before : start], stem)):
                        yield tags, tokens, start - before, start + 1


def cast_net(listing: Listing, wanted: Collection[str], relations: Relations) -> None:
    """Mark the images that may have a wanted label as unknown for it, and say so.

    `wanted` holds the canonical labels that the manifest names or its rules match. Those hide nothing.
    """
    if not listing.exhaustive:
        return
    wanted = frozenset(label for label in wanted if " " not in label)  # A label with a space stands for a folder.
    finder = _Finder(wanted, relations)
    hiding = _hiding_labels(listing, finder, wanted, relations)
    caught: list[_Catch] = []
    for index, entry in enumerate(listing.entries):
        labels = entry.labels or ()
        if not entry.unknown and (not hiding or hiding.keys().isdisjoint(labels)):
            continue
        inside = {tag: label for label in labels for tag in hiding.get(label, ())}
        unclear = [text for text in entry.unknown if isinstance(text, Unclear)]
        inside |= {tag: text for text in unclear for tags, *_ in finder.find(text) for tag in tags}
        tags = sorted(inside.keys() - relations.expand(labels)) if inside else []
        caught += [_Catch(entry.path, tag, inside[tag]) for tag in tags]
        unknown = [label for label in entry.unknown if not isinstance(label, Unclear)]
        listing.entries[index] = entry._replace(unknown=(*unknown, *tags))
    if caught:
        _report(listing, caught)


def _hiding_labels(
    listing: Listing, finder: _Finder, wanted: frozenset[str], relations: Relations
) -> dict[str, set[str]]:
    """Return the tags within each label that is not established, and is too long or odd to be just a longer name."""
    counts = Counter(chain.from_iterable(entry.labels or () for entry in listing.entries))
    known = counts.keys() | wanted
    doubtful = defaultdict[str, set[str]](set)
    long = set()
    for label in counts.keys() - wanted - relations.labels:
        for tags, tokens, start, end in finder.find(label):
            rest = tokens[:start] + tokens[end:]
            if len(rest) != 1 or unicodedata.category(rest[0][0])[0] in "PS":
                long.add(label)
            # `flying_fox` is a longer name. `fox_snow` may lack its comma, and `a_fox` may have an article.
            if label in long or rest[0] in known or (start and len(rest[0]) <= _SHORT_WORD and counts[label] < SEVERAL):
                doubtful[label] |= tags

    holders = defaultdict[str, list[Entry]](list)
    for entry in listing.entries if doubtful else ():
        for label in doubtful.keys() & (entry.labels or ()):
            holders[label].append(entry)
    in_the_open = Counter[str]()
    for label in counts.keys() & (wanted | relations.labels):
        in_the_open.update(dict.fromkeys(relations.expand([label]) & wanted, counts[label]))
    hiding = {}
    spared = []
    for label, tags in sorted(doubtful.items()):
        if not _is_established(label, holders[label], known):
            hiding[label] = tags
        elif label in long:
            for tag in sorted(tags):
                lacking = [entry for entry in holders[label] if tag not in relations.expand(entry.labels or ())]
                if len(lacking) > 2 * in_the_open[tag]:  # Then it is likely how this source spells the tag.
                    hiding.setdefault(label, set()).add(tag)
                elif is_many(len(lacking), in_the_open[tag]):
                    spared.append(_Catch(lacking[0].path, tag, label))
    if spared:
        listing.warnings.append(
            f"{listing.root}: common labels that hold a tag are taken for other things, so their images are its "
            f"negatives: {some_of(list(map(str, spared)))}. "
            f'If one means the tag, list both under the tag\'s "positive". {_IF_ANOTHER_THING}'
        )
    return hiding


def _is_established(label: str, holders: Iterable[Entry], known: Collection[str]) -> bool:
    """Whether the source uses a piece in several different lists. A caption that is merely repeated is one list."""
    parts = [part.strip("_") for part in label.translate(_AS_SPACES).split()]
    if len(parts) > 1 and all(part in known for part in parts):  # `fox|wolf` is two labels, however common.
        return False
    lists = set()
    for entry in holders:
        lists.add(entry.labels)
        if len(lists) >= SEVERAL:
            return True
    return False


def _report(listing: Listing, caught: Sequence[_Catch]) -> None:
    listing.skipped.mention(_CAUGHT, list(map(str, caught)))
    names = [f'"{tag}"' for tag, _ in Counter(catch.tag for catch in caught).most_common()]
    examples: dict[str, _Catch] = {}
    for catch in caught:
        examples.setdefault(_cure(catch, listing), catch)
        if len(examples) == _MOST_EXAMPLES:
            break
    listing.warnings.append(
        f"{listing.root}: {len({catch.path for catch in caught}):,} image(s) have {some_of(names)} only inside other "
        "text, so they are neither positives nor negatives. plan --skipped names them. "
        + " ".join(f"{catch}. {cure}" for cure, catch in examples.items())
    )


def _cure(catch: _Catch, listing: Listing) -> str:
    if isinstance(catch.text, Unclear):
        return catch.text.cure
    mark = next((letter for letter in catch.text if letter in _SEPARATORS), None)
    if mark is None or not listing.styles:  # Folder names and headers have no separator.
        return f'If that means the tag, write the tag by itself, or list both under its "positive". {_IF_ANOTHER_THING}'
    style = next(iter(listing.styles.values()))
    cured = Style(style.name, (*style.separators, mark))
    return f'If "{mark}" separates labels, write `{cured}` into the source. {_IF_ANOTHER_THING}'
