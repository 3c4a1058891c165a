"""The text that `predict` prints for one image, in each format. No object is built for an image's single tags."""

import json
from collections.abc import Sequence
from functools import cached_property

from jtp_dist.inference.tagging.vocabulary import Tagged
from jtp_dist.storage import spreadsheet

HEADERS = {"rows": "path,tag,probability,positive\n", "table": "path,tags\n", "jsonl": ""}


class Formatter:
    def __init__(self, names: Sequence[str], only_positive: bool) -> None:
        self._names = names
        self._only_positive = only_positive

    def rows(self, tagged: Tagged) -> str:
        path = _cell(str(tagged.path))
        cells = self._cells
        shown = tagged.by_tag(self._only_positive)
        return "".join([f"{path},{cells[tag]},{p:.6f},{positive:d}\n" for tag, p, positive in shown])

    def table(self, tagged: Tagged) -> str:
        """Spaces part the tags, as on the boorus: a tag may hold a comma, and never a space."""
        tags = " ".join(self._names[tag] for tag in tagged.ranked())
        return spreadsheet.lines([(str(tagged.path), tags)], for_people=True)

    def jsonl(self, tagged: Tagged) -> str:
        ranked = tagged.ranked()
        tags = [self._names[tag] for tag in ranked]
        probabilities = tagged.probabilities[ranked].round(6).tolist()
        return json.dumps({"path": str(tagged.path), "tags": tags, "probabilities": probabilities}) + "\n"

    def entries(self, tagged: Tagged) -> list[str]:
        """The image's entries in the list `predictions` of --json."""
        path = json.dumps(str(tagged.path))
        names = self._strings
        truth = ("false", "true")
        return [
            f'{{"path": {path}, "tag": {names[tag]}, "probability": {p!r}, "positive": {truth[positive]}}}'
            for tag, p, positive in tagged.by_tag(self._only_positive)
        ]

    @cached_property
    def _cells(self) -> list[str]:
        return [_cell(name) for name in self._names]

    @cached_property
    def _strings(self) -> list[str]:
        return [json.dumps(name) for name in self._names]


def _cell(text: str) -> str:
    return spreadsheet.lines([(text,)], for_people=True).removesuffix("\n")
