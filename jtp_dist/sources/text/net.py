"""The net under all readers: an image that has a tag only inside other text is unknown for it, and never its negative.

It knows no language. It compares words, and in scripts whose words do not stand alone, letters.
"""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from jtp_dist.sources.base import is_many
from jtp_dist.sources.listing import Listing, Style, some_of
from jtp_dist.sources.relations import Relations
from jtp_dist.sources.text import prose
from jtp_dist.sources.text.pieces import Sentence, Unclear
from jtp_dist.storage.decoding import fold

SEVERAL = 3  # Images on which a source must use a piece, for it to be an established label.

_ATTACHED = prose.UNSPACED + "\u0590-\u06ff\uac00-\ud7af"  # Hebrew, Arabic and Korean attach their particles.
_TOKEN = re.compile(rf"[{_ATTACHED}]|[^\W_{_ATTACHED}]+|[^\s_\\-]|\\(?![()\[\]])")
_SEPARATORS = ",;|/\\>#+&·•，、；｜／"
_AS_SPACES = str.maketrans(dict.fromkeys(_SEPARATORS, " "))
_SHORT_WORD = 3  # Letters, as articles have. An ending, as in `foxes`, is shorter.
_MOST_EXAMPLES = 3
_LONGEST_QUOTE = 200  # Characters.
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
        self._lengths = defaultdict[str, set[int]](set)  # By the last token.
        for label in wanted | relations.labels:
            if (tags := relations.expand([label]) & wanted) and (tokens := tuple(_TOKEN.findall(label))):
                self._tags[tokens] |= tags
                self._lengths[tokens[-1]].add(len(tokens))

    def find(self, text: str) -> Iterator[tuple[set[str], Tokens, Tokens]]:
        """Yield the tags at each place that names any, with up to two tokens before and after the place."""
        tokens = tuple(_TOKEN.findall(fold(text)))
        is_prose = isinstance(text, Sentence) or (len(tokens) > prose.LONG and not isinstance(text, Unclear))
        for end, last in enumerate(tokens, 1):
            for stem in (last, last[:-1], last[:-2]) if is_prose else (last,):
                for length in self._lengths.get(stem, ()) if stem == last or len(stem) >= _SHORT_WORD else ():
                    if length <= end and (tags := self._tags.get((*tokens[end - length : end - 1], stem))):
                        yield tags, tokens[max(end - length - 2, 0) : end - length], tokens[end : end + 2]


def cast_net(listing: Listing, wanted: Collection[str], relations: Relations) -> None:
    """Mark the images that may have a wanted label as unknown for it, and say so.

    `wanted` holds the canonical labels that the manifest names or its rules match. Those hide nothing.
    """
    if not listing.exhaustive:
        return
    wanted = frozenset(label for label in wanted if " " not in label)  # A label with a space stands for a folder.
    finder = _Finder(wanted, relations)
    counts = Counter(chain.from_iterable(entry.labels or () for entry in listing.entries))
    hiding, established = _labels_that_hold_tags(listing, counts, finder, wanted | relations.labels)
    caught: list[_Catch] = []
    spared = {}
    for index, entry in enumerate(listing.entries):
        labels = entry.labels or ()
        if not entry.unknown and (not hiding or hiding.keys().isdisjoint(labels)):
            continue
        inside = [(tag, label) for label in labels for tag in hiding.get(label, ())]
        unclear = [text for text in entry.unknown if isinstance(text, Unclear)]
        inside += [(tag, text) for text in unclear for tags, *_ in finder.find(text) for tag in tags]
        in_the_open = relations.expand(labels) if inside else frozenset()
        found = {}
        for tag, text in sorted(pair for pair in inside if pair[0] not in in_the_open):
            # A label that is far commoner than the tag is likely how this source spells the tag.
            if text not in established or counts[text] > 2 * counts[tag]:
                found[tag] = _Catch(entry.path, tag, text)
            elif is_many(counts[text], counts[tag]):
                spared[tag, text] = str(_Catch(entry.path, tag, text))
        caught += found.values()
        unknown = [label for label in entry.unknown if not isinstance(label, Unclear)]
        listing.entries[index] = entry._replace(unknown=(*unknown, *found))
    _report(listing, caught, list(spared.values()))


def _labels_that_hold_tags(
    listing: Listing, counts: Counter[str], finder: _Finder, named: frozenset[str]
) -> tuple[dict[str, set[str]], set[str]]:
    """Return the tags within each label that is more than a longer name, and which of those labels are established."""
    known = counts.keys() | named
    hiding = defaultdict[str, set[str]](set)
    long = set()
    for label in counts.keys() - named:
        for tags, before, after in finder.find(label):
            rest = before + after
            if len(rest) != 1 or unicodedata.category(rest[0][0])[0] in "PS":
                long.add(label)
            # `flying_fox` is a longer name. `fox_snow` may lack its comma, and `a_fox` may have an article.
            if (
                label in long
                or rest[0] in known
                or (before and len(rest[0]) <= _SHORT_WORD and counts[label] < SEVERAL)
            ):
                hiding[label] |= tags
    lists = defaultdict[str, set[tuple[str, ...] | None]](set)  # A caption that is merely repeated is one list.
    for entry in listing.entries if hiding else ():
        for label in hiding.keys() & (entry.labels or ()):
            if len(lists[label]) < SEVERAL:
                lists[label].add(entry.labels)
    established = {label for label in hiding if len(lists[label]) >= SEVERAL and not _joins_labels(label, known)}
    return {label: tags for label, tags in hiding.items() if label in long or label not in established}, established


def _joins_labels(label: str, known: Collection[str]) -> bool:
    """`fox|wolf` is two labels, however common."""
    parts = label.translate(_AS_SPACES).split()
    return len(parts) > 1 and all(part.strip("_") in known for part in parts)


def _report(listing: Listing, caught: Sequence[_Catch], spared: Sequence[str]) -> None:
    if caught:
        listing.skipped.mention("images that may have a tag", list(map(str, caught)))
        names = [f'"{tag}"' for tag, _ in Counter(catch.tag for catch in caught).most_common()]
        examples = {_cure(catch, listing): catch for catch in reversed(caught)}
        listing.warnings.append(
            f"{listing.root}: {len({catch.path for catch in caught}):,} image(s) have {some_of(names)} only inside "
            "other text, so they are neither positives nor negatives. plan --skipped names them. "
            + " ".join(f"{catch}. {cure}" for cure, catch in list(examples.items())[:_MOST_EXAMPLES])
        )
    if spared:
        listing.warnings.append(
            f"{listing.root}: common labels that hold a tag are taken for other things, so their images are its "
            f'negatives: {some_of(spared)}. If one means the tag, list both under its "positive". {_IF_ANOTHER_THING}'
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
