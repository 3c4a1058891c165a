"""Remove the weights and brackets with which prompts emphasise labels."""

import re

_WEIGHT = re.compile(r":\s*(?=[\d.]*[1-9])(?:\d*\.\d+|(?<!\d:)\d)\s*$")  # Not the 9 of `16:9`, and not zero.
_NOVELAI_WEIGHT = re.compile(r"(?=[\d.]*[1-9])[\d.]+::(?=.*\w)")
_BRACKET = re.compile(r"(?<!\\)[()\[\]{}]")
_WORD = re.compile(r"[^\W\d_]{2}|[^\W\x00-\x7f]")  # Faces such as `(^_^)` have none.
_OPENING = ("(", "[", "{")
_CLOSING = (")", "]", "}")


def ungrouped(pieces: list[str]) -> list[str]:
    """Give each piece its own emphasis where that spans several: `(fox`, `snow:1.2)` becomes `(fox)`, `(snow:1.2)`."""
    pieces = list(pieces)
    waiting: list[int] = []  # For each open bracket, its piece.
    has_weight = False
    for index, piece in enumerate(pieces):
        if "::" in piece:
            has_weight |= bool(_NOVELAI_WEIGHT.match(piece))
            pieces[index] = piece.removesuffix("::") if has_weight else piece
        elif piece.startswith(_OPENING) or (waiting and piece.endswith(_CLOSING)):
            opened, partners = _brackets(piece)
            for _ in range(min(len(waiting), list(partners.values()).count(None))):
                pieces[waiting.pop()] += ")"
                pieces[index] = f"({pieces[index]}"
            waiting += [index] * len(opened) if _WORD.search(piece) else []
    return pieces


def without_one_layer(piece: str, is_prompt: bool) -> str:
    """Return the inside of `(fox:1.2)`, `[fox]`, `{fox}` or `1.2::fox::`, or else the piece itself.

    Outside prompts, one bare pair of brackets is part of the label, as in a booru's `[oshi_no_ko]`.
    """
    if weight := _NOVELAI_WEIGHT.match(piece):
        return piece[weight.end() :].removesuffix("::").strip()
    if not piece.startswith(_OPENING) or _brackets(piece)[1].get(len(piece) - 1) != 0:
        return piece
    inner = piece[1:-1].strip()
    if (weight := _WEIGHT.search(inner)) and weight.start():
        return inner[: weight.start()].strip()
    return inner if (is_prompt or piece[0] == piece[1]) and _WORD.search(inner) else piece


def _brackets(piece: str) -> tuple[list[int], dict[int, int | None]]:
    """Return the indices of the brackets that stay open, and by each closing one's index that of its partner."""
    opened: list[int] = []
    partners: dict[int, int | None] = {}
    for bracket in _BRACKET.finditer(piece):
        if bracket[0] in _OPENING:
            opened.append(bracket.start())
        else:
            partners[bracket.start()] = opened.pop() if opened else None
    return opened, partners
