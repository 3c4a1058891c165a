"""Text for a terminal: aligned tables, and names that are safe to print."""

from collections.abc import Sequence


def table(header: Sequence[str], rows: Sequence[Sequence[object]], first_width: int | None = None) -> str:
    """Format a table. Columns of numbers are right-aligned, None is a dash, and a float has three decimals.

    Text in the first column wraps at `first_width`.
    """
    from tabulate import tabulate  # Imported late, since --help and status print no table.

    numeric = [any(isinstance(row[column], int | float) for row in rows) for column in range(len(header))]
    return tabulate(
        [header, *([_cell(value) for value in row] for row in rows)],  # As `headers`, the titles would be padded.
        tablefmt="plain",
        colalign=["right" if is_number else "left" for is_number in numeric],
        disable_numparse=True,  # Tags such as 007 and 1e5 are text.
        maxcolwidths=[first_width] + [None] * (len(header) - 1) if first_width else None,
        preserve_whitespace=True,
    )


def printable(text: str) -> str:
    """Escape the control characters that a file name may hold, so that a terminal does not obey them."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def _cell(value: object) -> str:
    return "-" if value is None else f"{value:.3f}" if isinstance(value, float) else printable(str(value))
