"""The one spelling in which labels are compared."""

import difflib
import functools
import html
import re
import sys
from collections.abc import Iterable
from html.entities import html5

from jtp_dist.storage.decoding import fold

# Hydrus's and the boorus' prefixes. `rating:` stays, since "safe" or "e" alone would mean something else.
NAMESPACES = (
    "artist",
    "character",
    "contributor",
    "copyright",
    "creator",
    "game",
    "general",
    "lore",
    "mangaka",
    "medium",
    "meta",
    "person",
    "series",
    "species",
    "studio",
    "theme",
)

_NAMESPACE = re.compile(rf"^(?:(?:{'|'.join(NAMESPACES)}):_*(?=[^_]))+")
_INVISIBLE = re.compile("[\0\ufeff\u200b\u200e\u200f]")
_ESCAPE = re.compile(r"\\+(?=[()\[\]])")
_ENTITY = re.compile(r"&(?:amp;)*(#\d{1,7};|#x[0-9a-f]{1,6};|[a-z]+;)", re.IGNORECASE)  # Some sites escape twice.


@functools.cache
def normalise(label: str) -> str:
    """Return the spelling by which labels are compared.

    The spelling has lower case, composed accents, underscores for spaces, no escapes or HTML entities, and no known
    namespace.
    """
    label = _ESCAPE.sub("", _INVISIBLE.sub("", without_entities(label)))
    return sys.intern(_NAMESPACE.sub("", "_".join(fold(label).split())))


def without_entities(text: str) -> str:
    """Replace HTML entities. Unlike `html.unescape`, this needs their semicolon, and so leaves `rock&reggae` alone."""

    def character(found: re.Match[str]) -> str:
        is_known = found[1].startswith("#") or found[1] in html5
        return html.unescape(f"&{found[1]}") if is_known else f"&{found[1]}"

    return _ENTITY.sub(character, text) if "&" in text else text


def folder_label(tag: str) -> str:
    """Return the label of a tag's own folder, for tags such as `Fox` and `fox` that normalise to the same label.

    The result holds a space, so it differs from every normalised label.
    """
    return f"folder {tag}"


def distinct(written: Iterable[str]) -> tuple[str, ...]:
    """Normalise labels, and drop repeats and blanks. The order is kept."""
    labels = dict.fromkeys(map(normalise, written))
    labels.pop("", None)
    return tuple(labels)


def nearest(label: str, known: Iterable[str]) -> list[str]:
    """Suggest up to three labels from `known` of which `label` may be a misspelling, the likeliest first."""
    label = normalise(label)
    # A typo rarely changes both ends, and comparing with every label of a booru would take seconds for each tag.
    likely = {other for other in known if other[:1] == label[:1] or other[-2:] == label[-2:] or label in other}
    likely.discard(label)
    close = difflib.get_close_matches(label, likely, n=3, cutoff=0.65)
    longer = sorted((other for other in likely if f"_{label}_" in f"_{other}_"), key=lambda other: (len(other), other))
    return list(dict.fromkeys(close + longer))[:3]
