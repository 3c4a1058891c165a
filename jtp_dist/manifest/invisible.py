"""Characters that an editor does not show, or shows as a space. They come with text from web pages and chats."""

import re
import unicodedata

_SPACES = "\xa0\u1680\u2000-\u200a\u202f\u205f\u3000\u3164"
_WIDTHLESS = "\xad\u061c\u180e\u200b\u200e\u200f\u202a-\u202e\u2060-\u206f\ufeff"
_JOINERS = "\u200c\u200d"  # Within a word they are spelling, in emoji and in scripts such as Persian.
_ALL = _SPACES + _WIDTHLESS + _JOINERS

WIDTHLESS = re.compile(f"[{_WIDTHLESS}]")
_QUOTED_OR_BESIDE_SYNTAX = re.compile(
    rf"""
    (?<![^\s\[{{,:{_ALL}]) (?P<quoted> "(?:[^"\\\n]|\\.)*+" | '[^'\n]*+' )
    | ^ [- {_ALL}]+                                      # The indentation, with the dashes of lists.
    | (?<=[ :,\[{{'"]) [{_ALL}]+
    | (?<![{_ALL}]) [{_ALL}]++ (?=[ :,\]}}\#]|$)
    """,
    re.MULTILINE | re.VERBOSE,
)


def plain(text: str) -> str:
    """The text as it looks."""
    return re.sub(f"[{_SPACES}]", " ", re.sub(f"[{_WIDTHLESS}{_JOINERS}]", "", text))


def with_plain_syntax(text: str) -> str:
    """YAML as it looks. Within quotes and within a value these characters stay, since a file's name may have them."""
    if text.isascii():
        return text
    return _QUOTED_OR_BESIDE_SYNTAX.sub(lambda found: found["quoted"] or plain(found[0]), text)


def named(text: str) -> str:
    """The text for a message, with the name of each such character in its place."""
    return re.sub(f"[{_ALL}]", lambda found: f"<U+{ord(found[0]):04X} {unicodedata.name(found[0], '')}>", text)
