"""What an app loses: by its one threshold on a merged base, and by the white square that TagGUI makes of an image.

Each job is exported as a user's would be, and its files are judged on the unseen images.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from PIL import Image
from scipy.special import logit

from benchmarks import clipart
from benchmarks.options import StudyOptions
from benchmarks.quality import SEEDS, Outcome, Trial, clipart_job
from jtp_dist.bench.result import Result
from jtp_dist.inference.export.apps import APPS
from jtp_dist.inference.export.job import ExportOptions, export
from jtp_dist.inference.export.move import APP_RANGE, APP_THRESHOLD, Moved
from jtp_dist.inference.published import ServedHeads
from jtp_dist.library.hashes import hash_file
from jtp_dist.manifest.load import load_manifest
from jtp_dist.manifest.settings import Manifest
from jtp_dist.model.base import Base
from jtp_dist.model.weights import Weights
from jtp_dist.release.calibration import NEVER, choose_threshold
from jtp_dist.runtime.world import LocalRank
from jtp_dist.stages.opened_plan import OpenedPlan

APP_THRESHOLDS = sorted([APP_THRESHOLD, *APP_RANGE])
SQUARE_IMAGES = 650  # The first by hash. onnxruntime takes minutes for them on a CPU.


def export_study(options: StudyOptions) -> Iterator[Result]:
    if options.manifest:
        trial = Trial(options, load_manifest(options.manifest), None)
        yield one_threshold(options, "export", *_trained(trial, "default"))
        return
    for library in clipart.LIBRARIES:
        trial = Trial(options, *clipart_job(options, library, library.tags))
        yield one_threshold(options, f"export-{library.name}-stepped", *_trained(trial, "recipe"))
        manifest, opened, outcomes = _trained(trial, "default")
        yield one_threshold(options, f"export-{library.name}", manifest, opened, outcomes)
        if library.name == "whole":  # The scenes are square already.
            files = (options.libraries / library.name / "unseen").glob("*.png")
            paths = dict(sorted((hash_file(path), path) for path in files)[:SQUARE_IMAGES])
            yield white_square(options, f"taggui-{library.name}", manifest, outcomes, paths)


def _trained(trial: Trial, method: str) -> tuple[Manifest, OpenedPlan, dict[str, Outcome]]:
    opened, outcomes, _ = trial.train(method, SEEDS[0])
    return trial.manifest.model_copy(update={"workspace": opened.workspace.root}), opened, outcomes


def one_threshold(
    options: StudyOptions, name: str, manifest: Manifest, opened: OpenedPlan, outcomes: Mapping[str, Outcome]
) -> Result:
    """`outcomes` are the extensions'. The ratio is the merged base's worst F1 at an app's threshold over theirs."""
    published = ServedHeads.open(manifest)
    outcomes = {tag: outcomes[tag] for tag in published.tags}
    scorer = opened.scorer(LocalRank(options.device))
    with options.scratch() as folder:
        export(manifest, folder, ExportOptions(name="merged", merged=True, device=options.device))
        merged = Base.open(folder / "merged.safetensors")
        rows = [merged.labels.index(tag) for tag in outcomes]
        heads = Weights(merged, scorer.device).built_in_heads[rows].float()
    moved = {}
    errors = []
    for (tag, own), head in zip(outcomes.items(), heads, strict=True):
        logits = scorer.logits(head[None], opened.store(), own.unseen.images)[:, 0]
        after = Moved.of(published.calibration(published.checkpoint(tag)))
        moved[tag] = Outcome(replace(own.unseen, logits=logits), choose_threshold(after.table) or NEVER, 0)
        near = abs(own.unseen.logits - after.move.threshold) < 1
        errors += (after.move.undone(logits) - own.unseen.logits)[near].tolist()
    extra = {"F1_of_the_extensions": _mean(outcomes), "F1_by_the_merged_table": _mean(moved)}
    extra |= {f"F1_merged_at_{at:.2f}": _mean(moved, at) for at in APP_THRESHOLDS}
    extra[f"F1_unmoved_at_{APP_THRESHOLD:.2f}"] = _mean(outcomes, APP_THRESHOLD)
    tagged = [(outcomes[tag].tagged, moved[tag].tagged) for tag in outcomes]
    extra["tags_that_differ_by_the_table"] = sum(len(a ^ b) for a, b in tagged) / sum(len(a | b) for a, b in tagged)
    extra["logit_error_near_the_threshold"] = float(np.sqrt(np.mean(np.square(errors or [0]))))
    ratio = min(_mean(moved, at) for at in APP_THRESHOLDS) / _mean(outcomes)
    return options.result(name, base=Path(manifest.model).stem, ratio=ratio, sizes={"tags": len(moved)}, extra=extra)


def white_square(
    options: StudyOptions, name: str, manifest: Manifest, outcomes: Mapping[str, Outcome], paths: Mapping[str, Path]
) -> Result:
    """The graph for TagGUI on the images `paths`, beside the extensions on the same. The ratio is that of their F1."""
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = torch.get_num_threads()
    with options.scratch() as folder:
        exported = export(manifest, folder, ExportOptions(name="study", app=APPS["taggui"]))
        session = onnxruntime.InferenceSession(exported.onnx, settings, providers=["CPUExecutionProvider"])
    labels = session.get_modelmeta().custom_metadata_map["classifier.labels"].split("\n")
    side = session.get_inputs()[0].shape[1]
    found = {image: session.run(None, {"pixels": as_square(path, side)})[0][0] for image, path in paths.items()}
    ours = {}
    theirs = {}
    for tag in exported.tags:
        unseen = outcomes[tag].unseen.where([image in found for image in outcomes[tag].unseen.images])
        logits = logit(np.array([found[image][labels.index(tag)] for image in unseen.images]).clip(1e-30, 1 - 1e-7))
        ours[tag] = replace(outcomes[tag], unseen=unseen)
        theirs[tag] = Outcome(replace(unseen, logits=logits), APP_THRESHOLD, 0)
    extra: dict[str, float] = {"images": len(found)}
    for key in ("F1", "mAP"):
        extra |= {f"{key}_of_the_extensions": _mean(ours, key=key), f"{key}_in_TagGUI": _mean(theirs, key=key)}
    ratio = _mean(theirs) / _mean(ours)
    return options.result(name, base=Path(manifest.model).stem, ratio=ratio, sizes={"tags": len(ours)}, extra=extra)


def as_square(path: Path, side: int) -> np.ndarray:
    """An opaque image as the WD taggers take it: centred on a white square, resized bicubically, in BGR."""
    with Image.open(path) as image:
        pixels = np.asarray(image.convert("RGB"))
    lacking = [max(pixels.shape[:2]) - size for size in pixels.shape[:2]]
    padded = np.pad(pixels, [*((own // 2, own - own // 2) for own in lacking), (0, 0)], constant_values=255)
    return np.asarray(Image.fromarray(padded).resize((side, side), Image.Resampling.BICUBIC), np.float32)[
        None, :, :, ::-1
    ]


def _mean(outcomes: Mapping[str, Outcome], threshold: float | None = None, key: str = "F1") -> float:
    return fmean(replace(own, threshold=threshold or own.threshold).scores()[key] for own in outcomes.values())
