"""What a list's punctuation shows of the style in which it is written."""

import re

HABIT = 0.2  # The share of a source's lists that must show a bar, a semicolon or a closing full stop.
MOST_WORDS_IN_A_LABEL = 5

# kohya has `|||` and `;;;`. One semicolon counts only between a word and a space: `;)` and `steins;gate` are labels.
COMMAS = r"[,，、；\t]|(?<![|_])\|\|\|(?![|_])|;;;|(?:(?<=\w[\w)])|(?<=[^\x00-\x7f]));(?= |$)"
_COMMA = re.compile(COMMAS)
_MAY_HAVE_COMMAS = re.compile(r"[,，、；\t|;]")
_INNER_UNDERSCORE = re.compile(r"\S_\S")
_NAMESPACED = re.compile(r"\w+:\S")
# Two words with a bar, a semicolon or the `>` of a hierarchy between them.
JOINTS = {mark: re.compile(rf"(?<!\w)\w*[^\W_]\)? ?{re.escape(mark)} ?[^\W_]\w*") for mark in "|;>"}


def evident_style(lines: list[str], marks: str) -> str | None:
    """Return the style that one list's separators show, or None if the list could be in any style."""
    for mark in marks:
        lines = [line.replace(mark, ", ") if JOINTS[mark].search(line) else line for line in lines]
    if len(lines) < 2:
        is_long = lines and len(lines[0].split()) > MOST_WORDS_IN_A_LABEL
        return next(map(_style_of_line, lines), None) or ("spaces" if is_long else None)
    # With a line for each category, a line may hold one label or many. One word fits every style.
    styles = [None if _is_one_label(line) else _style_of_line(line) for line in lines]
    if "commas" in styles:
        return "commas"
    words = sum(len(line.split()) for line, style in zip(lines, styles, strict=True) if style)
    phrases = sum(" " in line for line, style in zip(lines, styles, strict=True) if not style)
    return "spaces" if words > phrases else "lines"


def has_own_style(line: str) -> bool:
    """Whether one line among others is a list in itself."""
    return bool(_style_of_line(line)) and not _is_one_label(line)


def separates(mark: str, sample: list[list[str]], is_text: list[bool]) -> bool:
    """Whether `mark` joins various words in many lists. A real label such as `steins;gate` joins the same two."""
    joints = set()
    lists = 0
    for lines, text in zip(sample, is_text, strict=True):
        # Bars and `>` may be the levels of keywords within a list. A semicolon must be the list's only separator.
        if mark == ";" and (not text or len(lines) > 1 or any("," in line for line in lines)):
            continue
        pieces = (piece for line in lines if mark in line for piece in line.split(","))
        unspaced = (piece for piece in pieces if not any(is_spaced(part) for part in piece.split(mark)))
        found = {joint.lower() for piece in unspaced for joint in JOINTS[mark].findall(piece)}
        joints |= found
        lists += bool(found)
    return len(joints) > 1 and lists >= HABIT * len(sample)


def _style_of_line(line: str) -> str | None:
    if ", " in line:
        return "commas"
    # A booru's labels may hold a comma too, before an underscore or within a number.
    has_commas = _MAY_HAVE_COMMAS.search(line) and _COMMA.search(re.sub(r",_|(?<=\d),(?=\d{3})", "", line))
    if not is_spaced(line):
        return "commas" if has_commas else None
    # In "my_style,fox,deep snow", the spaces and the underscores are in different pieces.
    pieces = _COMMA.split(line) if has_commas else [line]
    return "commas" if 2 * sum(is_spaced(piece) for piece in pieces) < len(pieces) else "spaces"


def is_spaced(text: str) -> bool:
    """Whether a text has underscores within labels, and so spaces between them."""
    return " " in text.strip() and bool(_INNER_UNDERSCORE.search(text))


def _is_one_label(line: str) -> bool:
    """Whether a line looks like one of Hydrus's, such as `title:one, two`."""
    return bool(_NAMESPACED.match(line)) and line.count(",") < 3
