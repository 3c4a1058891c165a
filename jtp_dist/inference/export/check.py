"""`verify --export`: load an export's files as an app would, and compare what they give with the release's heads."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from scipy.special import expit, logit

from jtp_dist.errors import InputError
from jtp_dist.inference.export.folder import RECORD, ExportRecord, is_as_exported
from jtp_dist.inference.export.merged import MOVES_KEY, require_onnx
from jtp_dist.inference.export.move import Move
from jtp_dist.inference.published import ServedHeads, all_gone, open_release
from jtp_dist.inference.verify import load_extension
from jtp_dist.manifest.settings import Manifest
from jtp_dist.model.base import Base
from jtp_dist.storage import tensorfile
from jtp_dist.storage.documents import FrozenModel
from jtp_dist.workspace.paths import Workspace
from jtp_dist.workspace.releases import extension_name
from jtp_dist.workspace.report import BadImage

if TYPE_CHECKING:
    from jtp_dist.features.extraction import ImageFile
    from jtp_dist.inference.client import Client

ONNX_TOLERANCE = 1e-3  # In a probability, against float32 throughout.
MERGED_TOLERANCE = 0.5  # In a head's own logits, for the median image.
_IMAGES_OF_A_TAG = 16
_ONNX_IMAGES = 32  # Of which only the few of the most extreme shapes are run.


class FileResult(FrozenModel):
    measured: str | None = None
    images: int = 0
    largest_difference: float | None = None  # In probability.
    faults: list[str] = []


class ExportCheck(FrozenModel):
    release: int
    ok: bool
    files: dict[str, FileResult]
    gone: list[BadImage]


def verify_export(manifest: Manifest, folder: Path, tags: Sequence[str] = (), device: str = "auto") -> ExportCheck:
    record = ExportRecord.read_if_intact(folder / RECORD)
    if record is None:
        raise InputError(f"{folder} has no intact {RECORD}. Give the folder that export named in its last line.")
    published = ServedHeads.open(manifest, tags, open_release(Workspace.of(manifest), record.release))
    checker = _Checker(published, folder, device)
    results = {}
    for name in record.files:
        if is_as_exported(folder, name, record.files):
            results[name] = checker.check(name)
        elif not name.endswith(".md"):  # The model card is there to be edited.
            fault = "it has changed since it was exported" if (folder / name).exists() else "it is missing"
            results[name] = FileResult(faults=[fault])
    ok = not any(result.faults for result in results.values())
    return ExportCheck(release=record.release, ok=ok, files=results, gone=checker.gone())


class _Checker:
    def __init__(self, published: ServedHeads, folder: Path, device: str) -> None:
        self._published = published
        self._folder = folder
        self._device = device
        self._clients: list[Client] = []
        versions = published.base.architecture.extension_outputs
        self._extensions = {extension_name(tag, at): (tag, at) for tag in published.tags for at in versions}

    def check(self, name: str) -> FileResult:
        if name in self._extensions:
            tag, version = self._extensions[name]
            checkpoint = self._published.checkpoint(tag)
            table = self._published.calibration(checkpoint).table
            return FileResult(
                faults=load_extension(self._published, self._folder, tag, version, checkpoint, table).faults
            )
        if name.endswith(".onnx"):
            return self._check_onnx(self._folder / name)
        if name.endswith(".safetensors") and not name.startswith(("extensions/", "extensions-v1/")):
            return self._check_merged(self._folder / name)
        return FileResult()

    def gone(self) -> list[BadImage]:
        reasons = {str(file.path): why for client in self._clients for file, why in client.unreadable.items()}
        return [BadImage(path=path, reason=why) for path, why in sorted(reasons.items())]

    def _check_merged(self, path: Path) -> FileResult:
        """Each head is tried on the validation images nearest to its threshold, where a wrong shift would show."""
        import torch

        from jtp_dist.features.samples import FULL
        from jtp_dist.model.weights import Weights

        base = self._published.base
        merged = Base.open(path)
        moves = _moves(tensorfile.views(np.memmap(path, mode="r").data)[1])
        old, new = (Weights(own, torch.device("cpu")).built_in_heads.float() for own in (base, merged))
        untouched = [row for row, tag in enumerate(base.labels) if tag not in moves]
        if merged.hash_weights()[0] != self._published.base_id.trunk or not old[untouched].equal(new[untouched]):
            return FileResult(faults=["its trunk or its built-in tags are not those of the release's base"])
        tags = [tag for tag in self._published.tags if tag in moves]
        if not tags:
            return FileResult()
        heads, thresholds = self._published.heads(tags)
        client = self._client([*heads, *(new[merged.labels.index(tag)].numpy() for tag in tags)])
        files = [self._files(tag, logit(at), _IMAGES_OF_A_TAG) for tag, at in zip(tags, thresholds, strict=True)]
        pairs = [(number + half, file) for number, own in enumerate(files) for file in own for half in (0, len(tags))]
        logits = client.logits(pairs, client.trunk_dtypes[0], FULL)
        if not logits:
            raise all_gone(self._published.release, self.gone())
        faults = []
        differences = []
        for number, tag in enumerate(tags):
            read = [file for file in files[number] if (number, file) in logits]
            ours, theirs = (np.array([logits[number + half, file] for file in read]) for half in (0, len(tags)))
            differences += abs(expit(theirs) - expit(moves[tag].applied(ours))).tolist()
            if not read:
                faults.append(f"none of the validation images of {tag} can be read, so it could not be checked")
            elif not (off := abs(np.median(moves[tag].undone(theirs) - ours))) <= MERGED_TOLERANCE:
                faults.append(f"the logits of {tag} are off by {off:.2f}, over {MERGED_TOLERANCE}")
        return _result(len({file for _, file in logits}), float(np.nanmax(differences, initial=0)), faults)

    def _check_onnx(self, path: Path) -> FileResult:
        require_onnx()
        import onnxruntime

        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        metadata = session.get_modelmeta().custom_metadata_map
        moves = _moves(metadata)
        labels = metadata["classifier.labels"].split("\n")
        tags = self._published.tags
        client = self._client(self._published.heads(tags)[0])
        files = list(dict.fromkeys(file for tag in tags[:_ONNX_IMAGES] for file in self._files(tag, 0, _ONNX_IMAGES)))
        images = _of_extreme_shapes([pixels for _, pixels in client.decoded(files[:_ONNX_IMAGES])])
        if not images:
            raise all_gone(self._published.release, self.gone())
        inputs = images
        if isinstance(side := session.get_inputs()[0].shape[1], int):
            images, inputs = zip(*(_in_square(pixels, side) for pixels in images), strict=True)

        # Our heads come first among the client's, and then the base's own.
        columns = {tag: len(tags) + row for row, tag in enumerate(self._published.base.labels) if tag not in moves}
        columns |= {tag: number for number, tag in enumerate(tags) if tag in moves}
        logits = client.unrounded_logits(images)[:, list(columns.values())]
        moved = np.stack([moves.get(tag, Move()).applied(own) for tag, own in zip(columns, logits.T, strict=True)], 1)
        expected = {"probabilities": expit(logits), "moved_probabilities": expit(moved)}
        numbers = {tag: number for number, tag in enumerate(labels)}
        found = np.stack([session.run(None, {"pixels": pixels[None]}) for pixels in inputs], 1)
        wanted = np.stack([expected[output.name] for output in session.get_outputs()])
        largest = float(np.nan_to_num(abs(found[:, :, 0, [numbers[tag] for tag in columns]] - wanted), nan=1).max())
        faults = [f"a probability is off by more than {ONNX_TOLERANCE}"] if largest > ONNX_TOLERANCE else []
        return _result(len(images), largest, faults)

    def _client(self, heads: Sequence[np.ndarray]) -> "Client":
        from jtp_dist.inference.client import Client

        published = self._published
        preprocessing = published.base_id.preprocessing(published.max_seqlen)
        self._clients.append(Client(published.base, preprocessing, heads, self._device))
        return self._clients[-1]

    def _files(self, tag: str, near: float, count: int) -> "list[ImageFile]":
        """The tag's validation images whose recorded logits are nearest to `near`."""
        from jtp_dist.features.extraction import ImageFile

        release = self._published.release
        scored = self._published.checkpoint(tag).split("validation").drawn
        images = [scored.images[at] for at in abs(scored.logits - near).argsort(kind="stable")[:count]]
        return [ImageFile(Path(release.paths.get(image, "")), image, release.workspace.hashes) for image in images]


def _moves(metadata: Mapping[str, str]) -> dict[str, Move]:
    """Of each head in a merged file. Version 1 moved none."""
    stored = json.loads(metadata.get(MOVES_KEY, "{}"))
    return {tag: Move(*stored.get(tag, ())) for tag in metadata["jtp_dist.heads.tags"].split()}


def _result(images: int, largest: float, faults: list[str]) -> FileResult:
    measured = f"probabilities within {largest:.2g} on {images} images"
    return FileResult(measured=measured, images=images, largest_difference=largest, faults=faults)


def _of_extreme_shapes(images: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
    """The first, the widest, the tallest, the smallest and the largest."""
    if not images:
        return []
    heights, widths = np.array([pixels.shape[:2] for pixels in images]).T
    extremes = [int(pick(by)) for by in (widths / heights, widths * heights) for pick in (np.argmin, np.argmax)]
    return [images[number] for number in sorted({0, *extremes})]


def _in_square(pixels: np.ndarray, side: int) -> tuple[np.ndarray, np.ndarray]:
    """An image on its grid, and the apps' input from which the graph recovers exactly that image."""
    pixels = pixels[:side, :side].copy()
    pixels[0, 0] = 0  # Or white edges would pass for padding.
    margins = [((side - size) // 2,) * 2 for size in pixels.shape[:2]]
    return pixels, np.pad(pixels, [*margins, (0, 0)], constant_values=255)[:, :, ::-1].astype(np.float32)
