"""The current heads' validation figures at other resolutions. The cache is neither read nor written."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from jtp_dist import progress
from jtp_dist.errors import InputError
from jtp_dist.manifest.settings import Manifest
from jtp_dist.plans import Counts
from jtp_dist.release import figures
from jtp_dist.release.report import BadImage, Figures
from jtp_dist.stored import Value
from jtp_dist.tools.published import Published
from jtp_dist.train import metrics
from jtp_dist.train.checkpoint import Scored

SEQLENS = range(64, 2049)  # What the clients allow.
_SCORED = "images scored"


class AtSeqlen(Figures):
    """The figures are at the published threshold. They are None if the images of a class are all gone."""

    validation: Counts
    best_threshold: float | None = None  # What calibrating at this resolution would choose,
    best_cti: float | None = None  # and reach.


class Evaluation(Value):
    release: int
    max_seqlen: int  # The release's own.
    seqlens: list[int]
    tags: dict[str, dict[int, AtSeqlen]]
    gone: list[BadImage]


def evaluate(manifest: Manifest, seqlens: Sequence[int], tags: Sequence[str] = (), device: str = "auto") -> Evaluation:
    if outside := [seqlen for seqlen in seqlens if seqlen not in SEQLENS]:
        raise InputError(f"--seqlen {outside[0]}: the clients allow {SEQLENS[0]} to {SEQLENS[-1]} patches.")
    published, seqlens = Published.open(manifest, tags), sorted(set(seqlens))
    heads, sides, thresholds = [], [], []
    for checkpoint in map(published.checkpoint, published.tags):
        heads.append(checkpoint.head)
        sides.append(checkpoint.side("validation"))
        thresholds.append(published.threshold(checkpoint))
    logits, gone = _score(published, heads, sides, seqlens, device)
    return Evaluation(
        release=published.release.number,
        max_seqlen=published.max_seqlen,
        seqlens=seqlens,
        tags={
            tag: {n: _measure(published, tag, sides[at], logits[at, n], thresholds[at]) for n in seqlens}
            for at, tag in enumerate(published.tags)
        },
        gone=gone,
    )


def _score(
    published: Published, heads: Sequence[np.ndarray], sides: Sequence[Scored], seqlens: Sequence[int], device: str
) -> tuple[dict[tuple[int, int], dict[str, float]], list[BadImage]]:
    """Logits by head number, seqlen and image, and the images that are gone."""
    from jtp_dist.cache.extraction import ImageFile
    from jtp_dist.tools.scorer import Scorer

    users, logits = defaultdict[str, list[int]](list), defaultdict[tuple[int, int], dict[str, float]](dict)
    for number, side in enumerate(sides):
        for image in side.images:
            users[image].append(number)
    wanted = {ImageFile(Path(published.release.paths.get(image, "")), image): image for image in sorted(users)}
    scorer, gone = Scorer(published, heads, device), dict[ImageFile, BadImage]()

    def failed(file: ImageFile, error: Exception) -> None:
        gone[file] = BadImage(path=str(file.path), reason=str(error))
        progress.advance(_SCORED)

    progress.reset()
    progress.expect(_SCORED, len(wanted) * len(seqlens))
    for seqlen in seqlens:
        for file, features in scorer.features(wanted, seqlen, failed):
            image = wanted[file]
            for number, logit in zip(users[image], scorer.logits(features, users[image]).tolist(), strict=True):
                logits[number, seqlen][image] = logit
            progress.advance(_SCORED)
        if not logits:
            first = next(iter(gone.values()))
            raise InputError(
                f"none of the {len(gone)} validation images of release {published.release.number} can be read, as "
                f"{first.path}: {first.reason}. Mount their disk, or run the manifest if they have moved."
            )
    return logits, sorted(gone.values(), key=lambda image: image.path)


def _measure(published: Published, tag: str, side: Scored, logits: dict[str, float], threshold: float) -> AtSeqlen:
    images = [image for image in side.images if image in logits]
    labels = side.labels[[image in logits for image in side.images]]
    scored, state = Scored(images, labels, np.array([logits[image] for image in images])), published.release.state
    counts = figures.counts(scored)
    if not counts.positive or not counts.negative:
        return AtSeqlen(validation=counts)
    best, cti = metrics.best_threshold(scored.logits, labels, state.listed[tag].validation_thresholds)
    measured = figures.measure(scored, threshold, state.tags[tag].prevalence)
    return AtSeqlen(validation=counts, best_threshold=round(best, 6), best_cti=round(cti, 6), **dict(measured))
