"""A tag's audit: questions on images drawn at random from those that its head tags and its sources do not.

The answers are ordinary corrections. What makes them a fair sample is the draw, so only that is stored here, in a file
beside the table of corrections.
"""

import math
import random
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from jtp_dist.errors import Damaged, InputError
from jtp_dist.library.corrections import Answer
from jtp_dist.sources.labels import normalise
from jtp_dist.storage import files
from jtp_dist.storage.documents import Document, FrozenModel

_SETTLED = 0.1  # Half the 95% interval that the unanswered images leave to a tag's precision.
_LOCK_SECONDS = 30


class Question(FrozenModel):
    image: str
    chance: float  # That one draw gave this image: one over the number of images that it was drawn from.


@dataclass(frozen=True)
class Audit:
    counted: dict[str, float]  # The chance of each image whose answer counts.
    open: list[str]  # The images that are still to be answered, in the order in which they were drawn.


class Audits(Document):
    tags: dict[str, list[Question]] = {}

    @classmethod
    def beside(cls, corrections: Path) -> "Audits":
        path = audits_path(corrections)
        try:
            return cls.read(path)
        except FileNotFoundError:
            return cls()
        except Damaged:
            raise InputError(
                f"{path} is damaged. Restore it, or delete it: the answers then stay, but count as no audit."
            ) from None

    def following(self, successors: Mapping[str, str], tags: Iterable[str], resolve: Callable[[str], str]) -> "Audits":
        """The questions under today's hashes and names. `resolve` gives one result for all names of a tag."""
        names = {resolve(normalise(name)): name for name in tags} if self.tags else {}
        followed = defaultdict[str, list[Question]](list)
        for tag, questions in self.tags.items():
            followed[names.get(resolve(normalise(tag)), tag)] += [
                Question(image=successors.get(own.image, own.image), chance=own.chance) for own in questions
            ]
        return Audits(tags=followed)

    def of(self, tag: str, answers: Mapping[str, Answer], lacks_label: Callable[[str], bool]) -> Audit:
        """`lacks_label` says whether an image is still in the library, without the tag in its sources.

        Answers count up to the first open question, since people would otherwise pick the easy ones, or the yeses.
        """
        audit = Audit({}, [])
        for question in self.tags.get(tag, ()):
            if lacks_label(question.image):
                if question.image not in answers:
                    audit.open.append(question.image)
                elif not audit.open and answers[question.image] != "skip":
                    audit.counted[question.image] = question.chance
        return audit


def audits_path(corrections: Path) -> Path:
    return corrections.with_suffix(".audit.json")


def draw(corrections: Path, tag: str, population: Collection[str], count: int) -> Audits:
    """Add up to `count` questions to the tag's audit, and return all audits once they are on the disk.

    `population` holds the images that the head tags, among those that count as its negatives for want of a label
    (`TagLabels.drawable`, which leaves out the answered ones).
    """
    path = audits_path(corrections).resolve()
    with files.locked(path.with_name(f".{path.name}.lock"), str(path), _LOCK_SECONDS):
        tags = Audits.beside(corrections).tags
        asked = tags.get(tag, [])
        left = sorted(set(population) - {question.image for question in asked})
        drawn = random.sample(left, min(count, len(left)))
        audits = Audits(tags=tags | {tag: asked + [Question(image=image, chance=1 / len(left)) for image in drawn]})
        audits.write(path)
    return audits


def answers_to_settle(tagged: int, unanswered: int, yes: int, no: int) -> int:
    """About how many more answers would leave the tag's precision unsure by at most 0.1 for want of labels.

    The head tags `tagged` images, of which `unanswered` are the audit's population. `yes` and `no` count so far.
    """
    share = (yes + 2) / (yes + no + 4)  # Agresti and Coull's estimate.
    for more in range(unanswered):
        left = unanswered - more
        variance = share * (1 - share) * (1 / (yes + no + more + 2) + 1 / left)
        if 1.96 * left / tagged * math.sqrt(variance) <= _SETTLED:
            return more
    return unanswered
