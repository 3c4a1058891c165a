"""How planning, a rank's start and gather grow with images and tags."""

import io
import itertools
import json
import os
import random
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
from PIL import Image

from jtp_dist.bench.result import BenchOptions, Rate, Result, peak_host_memory
from jtp_dist.errors import JtpDistError
from jtp_dist.features.shards import ROW, TAR, SlotTable
from jtp_dist.library import hashes
from jtp_dist.library.split import SPLITS
from jtp_dist.manifest.load import load_manifest
from jtp_dist.runtime.world import LocalRank
from jtp_dist.sources import demo
from jtp_dist.stages import plan as planning
from jtp_dist.stages.extract import extract
from jtp_dist.stages.gather import gather
from jtp_dist.stages.opened_plan import OpenedPlan
from jtp_dist.stages.train import train
from jtp_dist.workspace.checkpoints import Checkpoint, CheckpointRecord
from jtp_dist.workspace.local import LocalSettings
from jtp_dist.workspace.releases import CHECKPOINTS, STATE, Decision, ReleaseState, checkpoint_name

_SHAPES = ((60, 60), (100, 100), (133, 133), (280, 197), (438, 438), (744, 1052))
_PARTS = 8
_SHARD_IMAGES = 215  # As many as 512 MiB hold of the published bases' features at 1,024 patches.


class _Cost(NamedTuple):
    """Of a whole process."""

    seconds: float
    cpu_seconds: float
    peak: int  # Bytes.
    output: str

    def named(self, name: str) -> dict[str, float]:
        return {
            f"{name}_seconds": round(self.seconds, 1),
            f"{name}_cpu_seconds": round(self.cpu_seconds, 1),
            f"{name}_peak_MB": round(self.peak / 1e6),
        }


def scale(options: BenchOptions) -> Iterator[Result]:
    """A million files and 10,000 tags by rule: the first plan, a rank's start, and a night after 1% more labels."""
    yield _scale(options, *((1000, 10) if options.quick else (1_000_000, 10_000)))


def _scale(options: BenchOptions, images: int, tags: int) -> Result:
    folder = options.folder / "scale"
    # As on a booru: with 10,000 tags an image has 30, the commonest is on 40% of the images, and the rarest on 0.04%.
    table = ["path,tags\n"]
    for number, caption in enumerate(_captions(images, 4.4 / (np.arange(tags) + 11))):
        name = f"{number // 1000}/{number}.png"
        if number % 1000 == 0:
            original = folder / "images" / name
            original.parent.mkdir(parents=True)
            original.write_bytes(b"never read")
        else:  # Links spare the disk four gigabytes.
            os.link(original, f"{folder}/images/{name}")
        table.append(f"{name},{caption}\n")
    (folder / "labels.csv").write_text("".join(table[: images * 99 // 100]))
    manifest = folder / "tags.yaml"
    source = {"kind": "table", "path": "labels.csv", "images": "images"}
    rule = {"match": "tag_*", "min_images": 100}
    manifest.write_text(json.dumps({"model": "builtin:demo", "sources": [source], "tags": [rule]}))
    first = _in_a_process("plan-unread", manifest)
    opened = OpenedPlan.open(LocalSettings.of(load_manifest(manifest)), first.output)
    _pretend_to_extract(opened)
    rank = _in_a_process("rank", manifest, first.output)
    _pretend_to_publish(opened)
    (folder / "labels.csv").write_text("".join(table))
    later = _in_a_process("plan", manifest)
    tonight = OpenedPlan.open(opened.settings, later.output).plan.tags.values()
    if not any(planned.waiting for planned in tonight):
        raise JtpDistError("bench: the later night did not compare the labels with the published heads")
    return options.result(
        "scale",
        unit="images/s",
        rate=Rate.of(images, [first.seconds]),
        peak_memory=max(first.peak, later.peak),
        sizes={"images": images, "tags": len(opened.plan.tags), "parts": _PARTS},
        extra=first.named("plan")
        | later.named("later_plan")
        | rank.named("rank")
        | {"selection_MB": round(opened.workspace.selection(opened.plan.selection).stat().st_size / 1e6)},
    )


def _pretend_to_hash(chunk: hashes.Chunk) -> list[hashes.Hashed]:
    """Hash each path in place of its file. A file is read once in a library's life, and all ranks share that work."""
    digests = [bytes.fromhex(hashes.hash_bytes(bytes(path))) for path in chunk.paths]
    return [(digest, (400 + 8 * digest[0], 400 + 8 * digest[1])) for digest in digests]


def _pretend_to_extract(opened: OpenedPlan) -> None:
    """Give every image a slot in a shard. The tars are empty, since the measurements end before features are read."""
    images = opened.selection.used.hashes.view("S16").ravel()
    for start in range(0, len(images), _SHARD_IMAGES):
        rows = np.zeros(len(images[start : start + _SHARD_IMAGES]), ROW)
        rows["image"] = images[start : start + _SHARD_IMAGES]
        rows["patches"] = opened.plan.max_seqlen
        shard = opened.workspace.features(opened.plan.feature_key) / f"{start:032x}"
        SlotTable(rows, opened.plan.bits).write(shard)
        (shard / TAR).touch()


def _pretend_to_publish(opened: OpenedPlan) -> None:
    """Store what a later plan reads of a release: each head's images, their labels, and scores that agree with them."""
    frozen = opened.plan
    folder = opened.workspace.release(1)
    (folder / CHECKPOINTS).mkdir(parents=True)
    blank = {"base": "", "architecture": "", "images": "", "final": True, "candidates": []}
    blank |= dict.fromkeys(("seed", "epoch", "step", "chosen", "steps", "seconds"), 0)
    generator = np.random.default_rng(0)
    decisions = {}
    for name, planned in frozen.tags.items():
        arrays = {}
        for split, pair in zip(SPLITS, opened.selection.splits_of(name), strict=True):
            arrays[f"{split}.images"] = opened.selection.used.hashes.take(np.concatenate(pair), 0)
            arrays[f"{split}.labels"] = np.repeat(np.array([1, 0], np.uint8), [len(own) for own in pair])
        for part in ("images", "labels"):
            arrays[f"calibration.{part}"] = np.concatenate([arrays[f"{split}.{part}"] for split in SPLITS])
        labels = arrays["calibration.labels"]
        arrays["calibration.logits"] = 3 * labels + generator.standard_normal(len(labels), np.float32)
        record = CheckpointRecord.model_validate(blank | {"tag": name, "key": planned.inputs.key})
        (folder / checkpoint_name(name)).write_bytes(Checkpoint(record, arrays).dumps())
        known = planned.model_dump(include={"trained_with", "curated"})
        decisions[name] = Decision(sequence=1, decided=planned.inputs, head=planned.inputs.key, **known)
    shared = {name: getattr(frozen, name) for name in ReleaseState.model_fields.keys() & type(frozen).model_fields}
    state = shared | {"sequence": 1, "previous": None, "changed_in": 1, "tags": decisions}
    ReleaseState.model_validate(state).write(folder / STATE)
    opened.workspace.current.symlink_to(folder)


def rules(options: BenchOptions) -> Iterator[Result]:
    """1,000 tags from one rule through all stages on the demo base, and then a night without changes."""
    images, tags = (300, 4) if options.quick else (2000, 1000)
    manifest = load_manifest(_combinations_job(options.folder / "rules", images, tags))
    local = LocalRank(options.device)
    extra: dict[str, float] = {}
    for night, status in (("first", "promoted"), ("quiet", "unchanged")):
        times = [time.process_time()]
        opened = planning.plan(manifest, 1, planning.PlanOptions())
        times.append(time.process_time())
        for stage in (extract, train):
            stage(opened, 0, local)
            times.append(time.process_time())
        report = gather(opened, local)
        times.append(time.process_time())
        if [tag.status for tag in report.tags.values()] != [status] * tags:
            raise JtpDistError(f"bench: on the {night} night, not all {tags} tags were {status}")
        stages = zip(("plan", "extract", "train", "gather"), np.diff(times).tolist(), strict=True)
        extra |= {f"{night}_{stage}_cpu_seconds": round(seconds, 2) for stage, seconds in stages}
    extra["mAP"] = report.means["average_precision"]
    yield options.result("rules", sizes={"images": images, "tags": tags}, extra=extra)


def _combinations_job(folder: Path, images: int, tags: int) -> Path:
    """Demo images. Each tag says of four of the demo's tags whether they are shown, and so fits one in 16."""
    chance = random.Random(0)
    fours = itertools.combinations(demo.TAGS, 4)
    meanings = [dict(zip(four, shown, strict=True)) for four in fours for shown in itertools.product((0, 1), repeat=4)]
    (folder / "images").mkdir(parents=True)
    for number in range(images):
        shown = tuple(tag for tag in demo.TAGS if chance.random() < 0.5)
        own = [at for at, meaning in enumerate(meanings[:tags]) if all((t in shown) == meaning[t] for t in meaning)]
        (folder / "images" / f"{number}.png").write_bytes(demo.draw(shown, chance))
        (folder / "images" / f"{number}.txt").write_text(", ".join(["drawing", *(f"tag_{at}" for at in own)]))
    cheap = {"solve": True, "query": "even", "max_epochs": 0, "candidates": [], "validation_samples": 5, "force": True}
    settings = {
        "model": "builtin:demo",
        "sources": [{"kind": "captions", "path": "images"}],
        "cache": {"max_seqlen": 64},
        "tags": [{"match": "*", "exclude": "drawing", "min_images": 10, "min_precision": 0.1} | cheap],
    }
    (folder / "tags.yaml").write_text(json.dumps(settings))
    return folder / "tags.yaml"


def _captions(images: int, shares: np.ndarray) -> Iterator[str]:
    """Each image's labels, when tag_N is on that share of the images."""
    generator = np.random.default_rng(0)
    having = [generator.choice(images, max(2, round(share * images)), replace=False) for share in shares]
    pairs = np.sort(np.concatenate([own * len(shares) + tag for tag, own in enumerate(having)]))
    names = np.array([f"tag_{tag}" for tag in range(len(shares))], object)
    for start, end in itertools.pairwise(pairs.searchsorted(np.arange(images + 1) * len(shares)).tolist()):
        yield " ".join(["drawing", *names[pairs[start:end] % len(shares)]])


def _write_library(folder: Path, captions: Iterable[str]) -> None:
    """Small distinct images, with their captions in a table and in a file beside each."""
    blanks = [io.BytesIO() for _ in _SHAPES]
    for shape, file in zip(_SHAPES, blanks, strict=True):
        Image.new("1", shape[::-1]).save(file, "PNG")
    for subfolder in range(256):
        (folder / "images" / f"{subfolder:02x}").mkdir(parents=True)
    with (folder / "labels.csv").open("w") as table:
        table.write("path,tags\n")
        for number, caption in enumerate(captions):
            name = f"{number % 256:02x}/{number}"
            with open(f"{folder}/images/{name}.png", "wb") as image:
                image.write(blanks[number % len(blanks)].getvalue() + str(number).encode())
            (folder / "images" / f"{name}.txt").write_text(caption)
            table.write(f"{name}.png,{caption}\n")


def _in_a_process(*words: str | Path) -> _Cost:
    began = time.perf_counter()
    child = subprocess.run([sys.executable, "-m", __name__, *words], capture_output=True, text=True)
    if child.returncode:
        raise JtpDistError(f"bench: {words[0]} failed:\n{child.stderr}")
    return _Cost(time.perf_counter() - began, *json.loads(child.stdout))


class _Started(BaseException):
    """A rank is about to load features. What they take follows the memory budget, and not the size of the job."""


def _start_a_rank(manifest: str, plan_id: str) -> str:
    opened = OpenedPlan.open(LocalSettings.of(load_manifest(manifest)), plan_id, part=0)
    with mock.patch("jtp_dist.features.passes.Passes.run", side_effect=_Started):
        try:
            train(opened, 0, LocalRank("cpu"))
        except _Started:
            return ""
    raise JtpDistError("the rank loaded no features")


if __name__ == "__main__":
    if sys.argv[1] == "plan-unread":
        mock.patch.object(hashes, "hash_chunk", _pretend_to_hash).start()
    if sys.argv[1] == "rank":
        output = _start_a_rank(*sys.argv[2:])
    else:
        output = planning.plan(load_manifest(sys.argv[2]), _PARTS, planning.PlanOptions()).folder.id
    print(json.dumps([time.process_time(), peak_host_memory(), output]))
