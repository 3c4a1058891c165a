"""Aliases and implications between labels, as the boorus export them."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from jtp_dist.sources.labels import normalise
from jtp_dist.sources.tables.rows import Rows

_COLUMNS = {
    "antecedent": ("antecedent_name", "antecedent"),
    "consequent": ("consequent_name", "consequent"),
    "status": ("status",),
}
# The boorus apply a relation as soon as it is approved, while its posts are still being updated.
_ACTIVE = ("", "active", "processing", "queued")
_INACTIVE = ("approved", "deleted", "error", "inactive", "pending", "rejected", "retired")


class Relations:
    """Resolves aliases and implications. All labels, given and returned, are normalised by `labels.normalise`."""

    def __init__(self, aliases: dict[str, str], implications: Iterable[tuple[str, str]]) -> None:
        self._canonical = _ends_of_chains(aliases)
        self._implies: dict[str, set[str]] = {}
        for antecedent, consequent in implications:
            self._implies.setdefault(self.canonical(antecedent), set()).add(self.canonical(consequent))
        self.labels = frozenset([*self._canonical, *self._implies])  # Those that stand for others, or imply them.
        self._closures: dict[str, frozenset[str]] = {}
        self.warnings: list[str] = []

    @classmethod
    def load(cls, aliases: Path | None, implications: Path | None) -> "Relations":
        """Read the table of aliases and the table of implications. Either may be absent."""
        warnings: list[str] = []
        targets: dict[str, tuple[str, int]] = {}
        for alias, target, rows in _active_rows(aliases, warnings):
            first, line = targets.setdefault(alias, (target, rows.line))
            if first != target:
                raise rows.error(
                    f'"{alias}" is an alias of "{target}" here, and of "{first}" on line {line}. Keep one.'
                )
        implied = ((antecedent, consequent) for antecedent, consequent, _ in _active_rows(implications, warnings))
        relations = cls({alias: target for alias, (target, _) in targets.items()}, implied)
        relations.warnings = warnings
        return relations

    def canonical(self, label: str) -> str:
        """Return the label that an alias stands for. Any other label is returned unchanged."""
        return self._canonical.get(label, label)

    def expand(self, labels: Iterable[str]) -> frozenset[str]:
        """Return the canonical labels, with every label that they imply directly or indirectly."""
        if not self._canonical and not self._implies:
            return frozenset(labels)
        closures = self._closures
        return frozenset[str]().union(*[closures.get(label) or self._closure(label) for label in labels])

    def implied_by(self, label: str) -> list[str]:
        """Return what a canonical label implies directly, except what implies the label in turn."""
        return sorted(other for other in self._implies.get(label, ()) if label not in self.expand([other]))

    def _closure(self, label: str) -> frozenset[str]:
        reached = set()
        stack = [self.canonical(label)]
        while stack:
            if (implied := stack.pop()) not in reached:
                reached.add(implied)
                stack.extend(self._implies.get(implied, ()))
        self._closures[label] = frozenset(reached)
        return self._closures[label]


def _active_rows(path: Path | None, warnings: list[str]) -> Iterator[tuple[str, str, Rows]]:
    """Yield each active row's antecedent and consequent, and the reader, which knows the row's line."""
    if path is None:
        return
    rows = Rows(path, _COLUMNS, required=[["antecedent"], ["consequent"]])
    for cells in rows:
        antecedent, consequent, status = (normalise("" if cell is None else str(cell)) for cell in cells)
        if status not in (*_ACTIVE, "status") and not status.startswith(_INACTIVE):
            raise rows.error(f'the status "{status[:80]}" is unknown. Write "active", "pending" or "deleted".')
        if status in _ACTIVE and antecedent and consequent and antecedent != consequent:
            yield antecedent, consequent, rows
    warnings += rows.warnings


def _ends_of_chains(aliases: dict[str, str]) -> dict[str, str]:
    """Map each alias to the end of its chain. A cycle ends at its alphabetically first label."""
    ends: dict[str, str] = {}
    for label in aliases:
        trail: dict[str, int] = {}
        while label in aliases and label not in ends and label not in trail:
            trail[label] = len(trail)
            label = aliases[label]
        end = min(list(trail)[trail[label] :]) if label in trail else ends.get(label, label)
        ends.update(dict.fromkeys(trail, end))
    return ends
