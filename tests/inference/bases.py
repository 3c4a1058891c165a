"""A trained job on each tiny base, laid out as in a client's folder, whose built-in tags have known thresholds."""

import functools
import shutil

import numpy as np
from PIL import Image, PngImagePlugin

from jtp_dist.storage import tensorfile
from tests.support import FIXTURES, Job

BUILT_IN = ("circle", "square", "red_(colour)", "fox", "canid")
THRESHOLDS = {"circle": 0.03, "square": 0.5, "red_(colour)": None, "fox": 0.01, "canid": 0.99}
ODD_TAG = ">_<|`"
OURS = ("stripes", "circle", ODD_TAG)


def validation(threshold):
    """The best F1 is at `threshold` and the row after it. Without a threshold, no row has a precision of 0.1."""
    table = np.tile([5, 100, 900, 5], (99, 1))
    if threshold:
        table[round(threshold * 100) - 1 :][:2] = 9, 1, 999, 1
    return table


@functools.cache
def trained_job(kind, folder, implies, /):
    root = folder / f"private-{kind}-{implies}"
    for name in ("models", "data"):
        (root / "client" / name).mkdir(parents=True)
    arrays, metadata = tensorfile.views((FIXTURES / "reference" / kind / "base.safetensors").read_bytes())
    tables = {tag: validation(threshold) for tag, threshold in THRESHOLDS.items()}
    if "validation" in arrays:
        arrays["validation"] = np.stack(list(tables.values())).astype(np.float32)
    else:
        described = "tag,category,implications\ncircle,0,\nsquare,0,\nred_(colour),0,\nfox,5,canid\ncanid,5,\n"
        (root / "client/data/base-tags.csv").write_text(described)
        lines = [
            f"{tag},{(row + 1) / 100:.4f},{','.join(map(str, counts))}\n"
            for tag, table in tables.items()
            for row, counts in enumerate(table)
        ]
        (root / "client/data/base-val.csv").write_text("".join(["tag,threshold,tp,fp,tn,fn\n", *lines]))
    (root / "client/models/base.safetensors").write_bytes(tensorfile.dumps(arrays, metadata))
    tags = [
        {"name": "stripes", "category": "meta", "implies": ["fox"] if implies else []},
        {"name": "circle", "positive": "red_circle", "gate": False},
        {"name": ODD_TAG, "positive": "blue_square"},
    ]
    about = {"title": "Shapes", "author": "<b>me</b>", "license": "CC-BY-4.0"}
    job = Job(root, model="client/models/base.safetensors", cache={"max_seqlen": 128}, tags=tags, about=about)
    job.run()
    return job


def copy_of_trained_job(root, folder, implies=False):
    """A job with a release, and no images yet."""
    trained = trained_job("hydra35", folder, implies)
    job = Job(root, 0, **trained.settings | {"model": str(trained.root / trained.settings["model"])})
    shutil.copytree(trained.workspace, job.workspace, symlinks=True, ignore=shutil.ignore_patterns("runs", "plans"))
    return job


def rewrite_metadata(path):
    """Save a PNG again with one more comment, and in another compression."""
    with Image.open(path) as image:
        notes = PngImagePlugin.PngInfo()
        notes.add_text("Comment", image.text.get("Comment", "") + "x")
        image.copy().save(path, pnginfo=notes, compress_level=1)
