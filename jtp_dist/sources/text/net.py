"""The net under all readers: an image that has a tag only inside other text is unknown for it, and never its negative.

It knows no language. It compares words, and in scripts whose words do not stand alone, letters.
"""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from enum import Enum, auto
from itertools import chain
from typing import NamedTuple

from jtp_dist.sources.base import is_many
from jtp_dist.sources.listing import Listing, Style, some_of
from jtp_dist.sources.relations import Relations
from jtp_dist.sources.text import prose
from jtp_dist.sources.text.pieces import Sentence, Unclear

SEVERAL = 3  # Images on which a source must use a piece, for it to be an established label.

_ATTACHED = prose.UNSPACED + "\u0590-\u06ff\uac00-\ud7af"  # Hebrew, Arabic and Korean attach their particles.
_TOKEN = re.compile(rf"[{_ATTACHED}]|[^\W_{_ATTACHED}]+|[^\s_\\-]|\\(?![()\[\]])")
_SEPARATORS = ",;|/\\>#+&·•，、；｜／"
_AS_SPACES = str.maketrans(dict.fromkeys(_SEPARATORS, " "))
# Accents, Hebrew's and Arabic's vowel marks, and characters without a width: one writer has them, and another not.
_OPTIONAL = re.compile(
    "[\xad\u0300-\u036f\u0591-\u05bd\u064b-\u065f\u200b-\u200f\u202a-\u202e\u2060-\u206f\ufe00-\ufe0f]"
)
_VOWELS = "aeiouyаеиоуыьюяαεηιου"  # An ending may replace one, as in `лисы`.
_ARTICLE = 3  # Letters at most.
_STEM = 3  # Letters at least. An ending, as in `foxes`, is shorter.
_MOST_EXAMPLES = 3
_LONGEST_QUOTE = 200  # Characters.
_IF_ANOTHER_THING = 'If it is another thing, list it under the tag\'s "hard_negatives".'

Tokens = tuple[str, ...]


class _Doubt(Enum):
    LEAVE_OUT = auto()
    WARN = auto()  # The image stays a negative.


class _Catch(NamedTuple):
    path: str
    tag: str
    text: str

    def __str__(self) -> str:
        return f'{self.path} has "{self.tag}" in "{self.text[:_LONGEST_QUOTE]}"'


class _Place(NamedTuple):
    """Where a text names tags, with up to two tokens on each side."""

    tags: set[str]
    before: Tokens
    after: Tokens
    has_ending: bool

    @property
    def is_long(self) -> bool:
        """Whether the text has punctuation, or two more words."""
        rest = self.before + self.after
        return len(rest) > 1 or any(unicodedata.category(token[0])[0] in "PS" for token in rest)


def _tokens(text: str) -> Tokens:
    """Return a text's words and marks, in a looser spelling than that of labels, so that `ｆｏｘ` is `fox`."""
    if not text.isascii():
        text = unicodedata.normalize("NFC", _OPTIONAL.sub("", unicodedata.normalize("NFKD", text)))
    return tuple(_TOKEN.findall(text.casefold()))


class _Finder:
    """Finds the wanted labels within a text, also by their aliases and by the labels that imply them."""

    def __init__(self, wanted: frozenset[str], relations: Relations) -> None:
        self._tags = defaultdict[Tokens, set[str]](set)
        self._lengths = defaultdict[str, set[int]](set)  # By the last token.
        for label in wanted | relations.labels:
            if (tags := relations.expand([label]) & wanted) and (tokens := _tokens(label)):
                for spelling in (tokens, ("".join(tokens),)):  # A hashtag has no spaces.
                    self._tags[spelling] |= tags
                    self._lengths[spelling[-1]].add(len(spelling))
        self._by_stem = defaultdict[str, list[str]](list)
        for last in self._lengths:
            if len(last) > _STEM and last[-1] in _VOWELS:
                self._by_stem[last[:-1]].append(last)

    def find(self, text: str) -> Iterator[_Place]:
        tokens = _tokens(text)
        is_prose = isinstance(text, Sentence) or len(tokens) > prose.LONG
        for end, word in enumerate(tokens, 1):
            stems = [stem for stem in (word[:-1], word[:-2]) if len(stem) >= _STEM]
            if is_prose:
                stems += [last for stem in stems for last in self._by_stem.get(stem, ())]
            for last in (word, *stems):
                for length in self._lengths.get(last, ()):
                    start = end - length
                    if start >= 0 and (tags := self._tags.get((*tokens[start : end - 1], last))):
                        yield _Place(tags, tokens[max(start - 2, 0) : start], tokens[end : end + 2], last != word)


def cast_net(listing: Listing, wanted: Collection[str], relations: Relations) -> None:
    """Mark the images that may have a wanted label as unknown for it, and say so.

    `wanted` holds the canonical labels that the manifest names or its rules match. Those hide nothing.
    """
    if not listing.exhaustive:
        return
    wanted = frozenset(label for label in wanted if " " not in label)  # A label with a space stands for a folder.
    finder = _Finder(wanted, relations)
    counts = Counter(chain.from_iterable(entry.labels or () for entry in listing.entries))
    hiding = _labels_that_hold_tags(listing, counts, finder, wanted | relations.labels)
    caught: list[_Catch] = []
    spared = {}
    for index, entry in enumerate(listing.entries):
        labels = entry.labels or ()
        if not entry.unknown and (not hiding or hiding.keys().isdisjoint(labels)):
            continue
        inside = [(tag, label) for label in labels for tag in hiding.get(label, ())]
        unclear = [text for text in entry.unknown if isinstance(text, Unclear)]
        inside += [(tag, text) for text in unclear for place in finder.find(text) for tag in place.tags]
        in_the_open = relations.expand(labels) if inside else frozenset()
        found = {}
        for tag, text in sorted(pair for pair in inside if pair[0] not in in_the_open):
            if isinstance(text, Unclear) or hiding[text][tag] is _Doubt.LEAVE_OUT:
                found[tag] = _Catch(entry.path, tag, text)
            elif (tag, text) not in spared:
                spared[tag, text] = str(_Catch(entry.path, tag, text))
        caught += found.values()
        unknown = [label for label in entry.unknown if not isinstance(label, Unclear)]
        listing.entries[index] = entry._replace(unknown=(*unknown, *found))
    _report(listing, caught, list(spared.values()))


def _labels_that_hold_tags(
    listing: Listing, counts: Counter[str], finder: _Finder, named: frozenset[str]
) -> dict[str, dict[str, _Doubt]]:
    """Return the tags that each label may mean, with what to do about each."""
    known = counts.keys() | named
    # A booru's labels come from a vocabulary. They are no phrases, and no comma can be missing in them.
    is_booru = {style.name for style in listing.styles.values()} == {"spaces"}
    places = [(label, place) for label in counts.keys() - named for place in finder.find(label)]
    lists = _lists_with(listing, {label for label, place in places if place.is_long})
    hiding = defaultdict[str, dict[str, _Doubt]](dict)
    for label, place in places:
        tags, before, after, has_ending = place
        if is_booru and (has_ending or ((before or after) and not place.is_long)):
            continue
        is_rare = (len(lists[label]) if place.is_long else counts[label]) < SEVERAL or _joins_labels(label, known)
        # `fox_ears` is a longer name. But `fox_snow` may lack its comma, and `fox_x2` is hardly a name.
        if after and not place.is_long and not (is_rare and (after[0] in known or len(after[0]) < _STEM)):
            continue
        # `a_fox` may have an article. `flying_fox` is a name, but `sleeping_fox` looks the same.
        is_name = before and not (place.is_long or has_ending) and len(before[0]) > _ARTICLE
        for tag in tags:
            # A phrase that is far commoner than the tag is likely how this source spells the tag.
            is_spelling = counts[label] > 2 * counts[tag] and not (is_booru or has_ending or is_name)
            if is_spelling or (is_rare and not (is_name and before[0] not in known)):
                hiding[label][tag] = _Doubt.LEAVE_OUT
            elif is_name or is_many(counts[label], counts[tag]):
                hiding[label].setdefault(tag, _Doubt.WARN)
    return hiding


def _lists_with(listing: Listing, labels: set[str]) -> dict[str, set[tuple[str, ...] | None]]:
    """Return up to SEVERAL different lists that have each label. A caption that is merely repeated is one list."""
    lists = defaultdict[str, set[tuple[str, ...] | None]](set)
    for entry in listing.entries if labels else ():
        for label in labels.intersection(entry.labels or ()):
            if len(lists[label]) < SEVERAL:
                lists[label].add(entry.labels)
    return lists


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
            f"{listing.root}: labels that hold a tag are taken for other things, so their images are its "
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
