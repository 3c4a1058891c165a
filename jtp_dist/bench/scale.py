"""How planning grows with images and tags, and how evenly it shares the work out."""

import io
import json
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from jtp_dist.bench.result import BenchOptions, Rate, Result, peak_host_memory
from jtp_dist.errors import JtpDistError
from jtp_dist.features.costs import extraction_costs, patch_counts
from jtp_dist.manifest.load import load_manifest
from jtp_dist.stages import plan as planning
from jtp_dist.workspace.plans import decode_numbers

_SHAPES = ((60, 60), (100, 100), (133, 133), (280, 197), (438, 438), (744, 1052))
_ROUNDS = 3
_RANKS = (8, 64, 512)


def plan(options: BenchOptions) -> Iterator[Result]:
    images, tags = _sizes(options)
    libraries = {
        "table": _library(options, images, tags, "table"),
        "captions": _library(options, images, tags, "captions"),
        "a_tenth_of_the_images": _library(options, images // 10, tags, "table"),
        "a_tenth_of_the_tags": _library(options, images, tags // 10, "table"),
    }
    for manifest in libraries.values():
        _plan_afresh(manifest)  # Hashes the images.
    rounds = [[_plan_afresh(path) for path in libraries.values()] for _ in range(1 if options.quick else _ROUNDS)]
    measured = dict(zip(libraries, np.array(rounds).transpose(1, 2, 0), strict=True))  # Seconds, and peaks.
    seconds = {name: float(np.median(times)) for name, (times, _) in measured.items()}
    yield options.result(
        "plan",
        unit="images/s",
        rate=Rate.of(images, measured["table"][0].tolist()),
        peak_memory=int(max(peaks.max() for _, peaks in measured.values())),
        sizes={"images": images, "tags": tags},
        extra={f"{name}_seconds": taken for name, taken in seconds.items()}
        | {f"{name}_peak_MiB": int(peaks.max()) >> 20 for name, (_, peaks) in measured.items()}
        | {f"cost_of_ten_times_the_{x}": seconds["table"] / seconds[f"a_tenth_of_the_{x}"] for x in ("images", "tags")},
    )


def balance(options: BenchOptions) -> Iterator[Result]:
    """The largest part's cost over the mean, and for training the least that the largest tag allows."""
    images, tags = _sizes(options)
    manifest, extra = load_manifest(_library(options, images, tags, "table")), dict[str, float]()
    for ranks in _RANKS:
        opened = planning.plan(manifest, ranks, planning.PlanOptions(force=True))
        shapes = [_SHAPES[int(Path(opened.paths[image]).stem) % len(_SHAPES)] for image in opened.selection.images]
        costs = extraction_costs(patch_counts(shapes, opened.plan.max_seqlen), opened.base.sizes.width)
        extracting = np.array([costs[decode_numbers(part)].sum() for part in opened.plan.extract])
        by_part = [[planned.cost for planned in opened.plan.tags_of(part)] for part in range(ranks)]
        training, each = np.array([sum(part) for part in by_part]), [cost for part in by_part for cost in part]
        extra |= {
            f"extract_at_{ranks}": float(extracting.max() / extracting.mean()),
            f"train_at_{ranks}": float(training.max() / training.mean()),
            f"least_for_train_at_{ranks}": max(1.0, float(max(each) / training.mean())),
            "largest_tag_over_smallest": max(each) / min(each),
        }
    yield options.result("balance", sizes={"images": images, "tags": tags}, extra=extra)


def _sizes(options: BenchOptions) -> tuple[int, int]:
    return (600, 20) if options.quick else (100_000, 1000)


def _library(options: BenchOptions, images: int, tags: int, kind: str) -> Path:
    """A manifest over small distinct files. Its tags have from 0.1% to 10% of the images, spread evenly in ratio."""
    folder, names = options.folder / f"library-{images}", [f"tag_{number}" for number in range(_sizes(options)[1])]
    if not folder.exists():
        generator, labels = np.random.default_rng(0), [["picture"] for _ in range(images)]
        for name, share in zip(names, np.geomspace(0.001, 0.1, len(names)), strict=True):
            for image in generator.choice(images, max(2, round(share * images)), replace=False):
                labels[image].append(name)
        _write_library(folder, [" ".join(own) for own in labels])
    source = {"path": "labels.csv", "images": "pictures"} if kind == "table" else {"path": "pictures"}
    settings = {"model": "builtin:demo", "sources": [{"kind": kind} | source], "tags": names[:: len(names) // tags]}
    manifest = folder / f"{kind}-{tags}.yaml"
    manifest.write_text(json.dumps(settings | {"workspace": f"{kind}.workspace"}))
    return manifest


def _write_library(folder: Path, captions: list[str]) -> None:
    blanks, rows = [io.BytesIO() for _ in _SHAPES], ["path,tags"]
    for shape, file in zip(_SHAPES, blanks, strict=True):
        Image.new("1", shape[::-1]).save(file, "PNG")
    for number, caption in enumerate(captions):
        path = folder / "pictures" / f"{number % 256:02x}" / f"{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(blanks[number % len(blanks)].getvalue() + str(number).encode())
        path.with_suffix(".txt").write_text(caption)
        rows.append(f"{path.parent.name}/{path.name},{caption}")
    (folder / "labels.csv").write_text("\n".join(rows))


def _plan_afresh(manifest: Path) -> tuple[float, int]:
    """The seconds and peak bytes of `plan` as a whole process."""
    began = time.perf_counter()
    child = subprocess.run([sys.executable, "-m", __name__, manifest], capture_output=True, text=True)
    if child.returncode:
        raise JtpDistError(f"bench: plan failed:\n{child.stderr}")
    return time.perf_counter() - began, int(child.stdout)


if __name__ == "__main__":
    planning.plan(load_manifest(sys.argv[1]), 8, planning.PlanOptions())
    print(peak_host_memory())
