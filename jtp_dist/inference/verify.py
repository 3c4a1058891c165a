"""Check a release as a client would use it: load the extension files, score the images, and compare with scores.csv."""

import csv
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jtp_dist import metrics
from jtp_dist.errors import InputError
from jtp_dist.features.samples import FULL
from jtp_dist.inference.published import ServedHeads, all_gone
from jtp_dist.manifest.settings import Manifest
from jtp_dist.model.extension import Extension
from jtp_dist.storage import files, spreadsheet
from jtp_dist.storage.documents import FrozenModel
from jtp_dist.workspace.checkpoints import Checkpoint
from jtp_dist.workspace.releases import extension_folder, extension_name
from jtp_dist.workspace.report import BadImage


class Tolerance(FrozenModel):
    """How far a file's logits may be from the recorded ones, as shares of 1 + |logit|."""

    each: float
    mean: float


# By the width of the features that a head's scores came from. docs/cache.md has the measurements.
TOLERANCES = {16: Tolerance(each=0.05, mean=0.05), 8: Tolerance(each=0.1, mean=0.05), 4: Tolerance(each=0.5, mean=0.1)}


class Difference(FrozenModel):
    """The recorded and the computed logit of one extension file on one image."""

    file: str
    tag: str
    path: str
    recorded: float
    computed: float | None  # None if the logit is not finite.


class FileCheck(FrozenModel):
    tag: str
    bits: int | None = None  # Of the features behind its recorded scores.
    tolerance: Tolerance | None = None
    images: int = 0
    largest_difference: float | None = None
    faults: list[str] = []


class Verification(FrozenModel):
    release: int
    ok: bool
    images: int
    largest_difference: float | None
    files: dict[str, FileCheck]  # By path within the release.
    beyond: list[Difference]  # Logits that differ by more than the tolerance.
    flipped: list[Difference]  # Decisions that differ, though the logits agree.
    gone: list[BadImage]
    other_type: list[str]  # Images that agree only when the trunk runs in another device's dtype.


class _Score(NamedTuple):
    path: str
    label: int
    logit: float


@dataclass(frozen=True)
class _ExtensionFile:
    name: str
    tag: str
    bits: int
    head: np.ndarray | None  # None if a client could not load the file.
    faults: list[str]


def verify(manifest: Manifest, tags: Sequence[str] = (), device: str = "auto") -> Verification:
    published = ServedHeads.open(manifest, tags)
    scores, thresholds = _read_csv_files(published)
    by_version = defaultdict[int, list[_ExtensionFile]](list)
    for tag in published.tags:
        checkpoint = published.checkpoint(tag)
        table = published.calibration(checkpoint).table
        for version in published.release.state.extension_versions(tag):
            by_version[version].append(
                load_extension(published, published.release.path, tag, version, checkpoint, table)
            )
    served = [file for version in sorted(by_version, reverse=True) for file in by_version[version]]
    loaded = [file for file in served if file.head is not None]
    computed, gone, other_type = _compute(published, loaded, scores, device)
    if not computed and not any(file.faults for file in served):
        raise all_gone(published.release, gone)
    checks = {}
    beyond = []
    flipped = []
    for file in served:
        checks[file.name], off, flips = _compare(file, scores[file.tag], computed[file.name], thresholds[file.tag])
        beyond += off
        flipped += flips
    checks |= dict(_stray_files(published))
    differences = [check.largest_difference for check in checks.values() if check.largest_difference is not None]
    return Verification(
        release=published.release.number,
        ok=not any(check.faults for check in checks.values()),
        images=len({path for logits in computed.values() for path in logits}),
        largest_difference=max(differences, default=None),
        files=checks,
        beyond=beyond,
        flipped=flipped,
        gone=gone,
        other_type=other_type,
    )


def _read_csv_files(published: ServedHeads) -> tuple[dict[str, list[_Score]], dict[str, float]]:
    """Return each tag's rows of scores.csv, and each tag's threshold from calibration.csv."""
    scores = defaultdict[str, list[_Score]](list)
    thresholds = {}
    csv_path = published.release.path / "scores.csv"
    try:
        for tag, path, label, logit in spreadsheet.loads(files.read_bytes(csv_path), for_people=True)[1:]:
            scores[tag].append(_Score(path, int(label), float(logit)))
        logits = [score.logit for rows in scores.values() for score in rows]
        if not scores.keys() >= set(published.tags) or not np.isfinite(logits).all():
            raise ValueError
        csv_path = published.release.path / "calibration.csv"
        for tag, threshold, _ in spreadsheet.loads(files.read_bytes(csv_path), for_people=False)[1:]:
            thresholds[tag] = float(threshold)
        if not thresholds.keys() >= set(published.tags):
            raise ValueError
    except (FileNotFoundError, ValueError, csv.Error):
        raise InputError(f"{csv_path} is lost or damaged. Run the manifest to publish an intact release.") from None
    return scores, thresholds


def load_extension(
    published: ServedHeads, folder: Path, tag: str, version: int, checkpoint: Checkpoint, table: np.ndarray
) -> _ExtensionFile:
    """Load an extension file by the clients' rules, and list where it disagrees with the release."""
    name = extension_name(tag, version)
    bits = checkpoint.record.bits
    try:
        loaded = Extension.load(folder / name, version, published.base)
    except (FileNotFoundError, IsADirectoryError):
        return _ExtensionFile(name, tag, bits, None, ["it is missing"])
    except ValueError as error:
        return _ExtensionFile(name, tag, bits, None, [f"a client would not load it: {error}"])
    faults = []
    export = published.release.state.listed[tag]
    for key, found, wanted in (
        ("label", loaded.tag, tag),
        ("category", loaded.category, export.category),
        ("implied tags", sorted(loaded.implies), sorted(export.implies)),
    ):
        if found != wanted:
            faults.append(f"it gives {found!r} as its {key}, and the release {wanted!r}")
    if not np.array_equal(loaded.head, checkpoint.head):  # No tolerance, however wide, can then hide a change.
        faults.append("its weights are not those of its checkpoint")
    if not np.array_equal(loaded.validation, table):
        faults.append("its validation table, from which a client takes its threshold, disagrees with its checkpoint")
    return _ExtensionFile(name, tag, bits, loaded.head, faults)


def _stray_files(published: ServedHeads) -> Iterator[tuple[str, FileCheck]]:
    """Yield the files that do not belong to the release, but that a client would load from its folders."""
    release = published.release
    for version in published.base.architecture.extension_outputs:
        tags = [tag for tag in release.state.served if version in release.state.extension_versions(tag)]
        ours = {release.path / extension_name(tag, version) for tag in tags}
        for path in sorted(set((release.path / extension_folder(version)).glob("[!.]*.safetensors")) - ours):
            fault = "it does not belong to this release, and a client would load it too"
            yield str(path.relative_to(release.path)), FileCheck(tag="", faults=[fault])


def _compute(
    published: ServedHeads, served: Sequence[_ExtensionFile], scores: dict[str, list[_Score]], device: str
) -> tuple[dict[str, dict[str, float]], list[BadImage], list[str]]:
    """Return the logits by file and image path, the unreadable images, and the images that needed another dtype.

    The trunk's rounding alone can move a correct head's logit past the tolerance, and a shared cache may hold features
    from devices of several dtypes. So can the cache's own rounding. An image that disagrees is therefore tried again
    as the cache would have held it, in each dtype.
    """
    from jtp_dist.features.extraction import ImageFile
    from jtp_dist.inference.client import Client, Pair

    computed = defaultdict[str, dict[str, float]](dict)
    if not served:
        return computed, [], []
    release = published.release
    hashes = {path: image for image, path in release.paths.items()}
    rows = {
        (number, ImageFile(Path(score.path), hashes.get(score.path), release.workspace.hashes)): score
        for number, file in enumerate(served)
        for score in scores[file.tag]
    }
    heads = [file.head for file in served if file.head is not None]
    client = Client(published.base, release.state.base.preprocessing(published.max_seqlen), heads, device)

    def agrees(pair: Pair, logit: float) -> bool:
        recorded = rows[pair].logit
        return abs(logit - recorded) <= TOLERANCES[served[pair[0]].bits].each * (1 + abs(recorded))

    own_dtype, *other_dtypes = client.trunk_dtypes
    logits = client.logits(rows, own_dtype, FULL)
    other_type = set[str]()
    for bits in sorted({file.bits for file in served}):
        for dtype in other_dtypes if bits == FULL else (own_dtype, *other_dtypes):
            apart = [pair for pair, logit in logits.items() if served[pair[0]].bits == bits and not agrees(pair, logit)]
            agreed = {pair: logit for pair, logit in client.logits(apart, dtype, bits).items() if agrees(pair, logit)}
            logits |= agreed
            other_type |= {rows[pair].path for pair in agreed if dtype != own_dtype}
    for (number, image), logit in logits.items():
        computed[served[number].name][rows[number, image].path] = logit
    gone = [BadImage(path=str(file.path), reason=reason) for file, reason in client.unreadable.items()]
    return computed, sorted(gone, key=lambda image: image.path), sorted(other_type)


def _compare(
    file: _ExtensionFile, scores: Sequence[_Score], computed: dict[str, float], threshold: float
) -> tuple[FileCheck, list[Difference], list[Difference]]:
    """Return the file's verdict, its logits beyond the tolerance, and its decisions that flip within the tolerance."""
    compared = [score for score in scores if score.path in computed]
    faults = list(file.faults)
    recorded = np.array([score.logit for score in compared])
    logits = np.array([computed[score.path] for score in compared])
    finite = np.isfinite(logits)
    distance = abs(logits - recorded)
    shares = distance / (1 + abs(recorded))
    tolerance = TOLERANCES[file.bits]
    within = shares <= tolerance.each
    before, now = (metrics.probabilities(np.nan_to_num(values)) >= threshold for values in (recorded, logits))

    def differences(chosen: np.ndarray) -> list[Difference]:
        return [
            Difference(
                file=file.name,
                tag=file.tag,
                path=compared[at].path,
                recorded=recorded[at],
                computed=round(logits[at], 6) if finite[at] else None,
            )
            for at in np.flatnonzero(chosen)
        ]

    if not within.all():
        off = f"{(~within).sum()} of {len(compared)} logits are off"
        faults.append(f"{off} by more than {tolerance.each} · (1 + |logit|)")
    elif compared and shares.mean() > tolerance.mean:
        faults.append(f"its logits are off by {shares.mean():.2f} · (1 + |logit|) on average, over {tolerance.mean}")
    if file.head is not None and not compared:
        faults.append("none of its validation images can be read, so it could not be checked")
    largest = round(distance[finite].max(), 6) if finite.any() else None
    check = FileCheck(
        tag=file.tag,
        bits=file.bits,
        tolerance=tolerance,
        images=len(compared),
        largest_difference=largest,
        faults=faults,
    )
    return check, differences(~within), differences(within & (before != now))
