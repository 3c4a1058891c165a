"""Decide which of our tags a caption should hold, from today's heads and the answers."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jtp_dist.images.decoder import Rejected
from jtp_dist.inference.captions.ledger import Ledger
from jtp_dist.inference.tagging.job import Predictor
from jtp_dist.inference.tagging.vocabulary import Tagged
from jtp_dist.library.corrections import Answer, Corrections
from jtp_dist.library.hashes import hash_bytes
from jtp_dist.library.path_index import PathIndex
from jtp_dist.library.tag_labels import resolve_names
from jtp_dist.library.written.record import Reason, WrittenTag
from jtp_dist.sources.labels import normalise
from jtp_dist.sources.reading import read_image
from jtp_dist.workspace.releases import listed_tags

# A tag is withdrawn below this share of its threshold. At the threshold itself it would come and go with each head.
_CLEARLY_BELOW = 0.5


class Choice(NamedTuple):
    wanted: dict[str, Reason]  # By the tag's name, the likeliest first.
    withdrawn: list[str]  # Labels, as the caption has them.
    withheld: dict[str, str]  # The tags that a head gives in vain, each with the name of the count that says why.


class TagChooser:
    """Tags are compared by `key`, which is the same for every spelling, alias and former name."""

    def __init__(self, predictor: Predictor, ledger: Ledger, every_tag: bool, restore: bool) -> None:
        """Without `every_tag`, only the predictor's tags are changed, and those that they imply."""
        published = predictor.published
        manifest = published.manifest
        vocabulary = self._vocabulary = predictor.vocabulary
        listed = listed_tags(manifest, published.release)
        self._resolve = resolve_names(listed.values(), ledger.relations)
        self._every_tag = every_tag
        self._restore = restore
        self._heads = {self.key(name): number for number, name in enumerate(vocabulary.names)}
        self._implies = defaultdict[str, list[str]](list)
        for name, settings in published.release.state.listed.items():
            self._implies[self.key(name)] += settings.implies
        for number, implied in vocabulary.implies.items():
            self._implies[self.key(vocabulary.names[number])] += [vocabulary.names[other] for other in implied]
        self._implied = {self.key(name) for key in self._heads for name in self._implies[key]}
        names = [*(listed if every_tag else ()), *vocabulary.names]
        self._names = {self.key(name): name for name in names}
        self._answers = self._read_answers(manifest.corrections, ledger)

    def key(self, name: str) -> str:
        return self._resolve(normalise(name))

    def choose(self, tagged: Tagged, ours: Mapping[str, WrittenTag], removed: Mapping[str, WrittenTag]) -> Choice:
        answers = self._answers.get(tagged.hash, {})
        confirmed = [key for key, answer in answers.items() if answer == "1" and key in self._names]
        # A yes overrules an earlier removal. If the yes made us write the tag, the removal came later.
        barred = {
            self.key(label): "removed_before"
            for label, tag in removed.items()
            if not self._restore and (tag.reason == "answer" or self.key(label) not in confirmed)
        }
        barred |= {key: "denied" for key, answer in answers.items() if answer == "0"}

        reaching = np.flatnonzero(tagged.probabilities >= self._vocabulary.thresholds)
        ranked = reaching[np.argsort(-tagged.probabilities[reaching], kind="stable")].tolist()
        offered: dict[str, Reason] = {self._vocabulary.names[number]: "head" for number in ranked}
        offered |= dict.fromkeys((self._names[key] for key in confirmed), "answer")
        staying = {self.key(label) for label, tag in ours.items() if self._stays(self.key(label), tag, tagged, answers)}
        unfollowed = [key for key in (*map(self.key, offered), *sorted(staying)) if key not in barred]
        while unfollowed:
            for name in self._implies[unfollowed.pop(0)]:
                if name not in offered:
                    offered[name] = "implied"
                    unfollowed += [] if self.key(name) in barred else [self.key(name)]

        wanted = {name: reason for name, reason in offered.items() if self.key(name) not in barred}
        staying.update(map(self.key, wanted))
        held = set(map(self.key, ours))
        return Choice(
            wanted={name: reason for name, reason in wanted.items() if self.key(name) not in held},
            withdrawn=[label for label in ours if self.key(label) not in staying],
            withheld={name: barred[self.key(name)] for name in offered if name not in wanted},
        )

    def _stays(self, key: str, tag: WrittenTag, tagged: Tagged, answers: Mapping[str, Answer]) -> bool:
        """Whether one of our tags stays although nothing gives it today. It may be another workspace's."""
        if answers.get(key) == "0" and (self._every_tag or key in self._heads or key in self._implied):
            return False
        if tag.seen:
            return True
        if (head := self._heads.get(key)) is not None:
            return bool(tagged.probabilities[head] >= _CLEARLY_BELOW * self._vocabulary.thresholds[head])
        return key not in {"head": (), "answer": self._names, "implied": self._implied}[tag.reason]

    def _read_answers(self, table: Path | None, ledger: Ledger) -> dict[str, dict[str, Answer]]:
        """The answers in force, by image and key."""
        corrections = Corrections.read(table) if table else Corrections(Path(), [], [])
        by_image = defaultdict[str, dict[str, Answer]](dict)
        if not corrections.rows:
            return by_image
        sources = [folder.hashed for folder in ledger.folders]
        image_at = PathIndex((source.listing.root, source.paths(), source.hashes()) for source in sources)
        corrections = corrections.following(ledger.pixels.follow(corrections.images, sources))
        for row in corrections.located(image_at).rows:
            if image := row.image or _hash_at(corrections.file_of(row)):
                by_image[image][self.key(row.tag)] = row.label
        return by_image


def _hash_at(path: Path) -> str | None:
    """For a row that names a file outside the captions sources, such as an identical copy in a table's folder."""
    try:
        return hash_bytes(read_image(path))
    except (OSError, Rejected):
        return None
