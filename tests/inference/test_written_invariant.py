"""Two libraries go through the same life, and only one is written. What is read from them must never differ."""

import itertools
import os
import random
import shutil
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import jtp_dist
from jtp_dist.inference.captions import ledger
from jtp_dist.inference.tagging.inputs import InputImage, Scored
from jtp_dist.inference.tagging.job import PredictOptions, Predictor
from jtp_dist.library.hashes import hash_file
from jtp_dist.runtime.world import World
from jtp_dist.storage import files
from jtp_dist.workspace.library import read_library
from jtp_dist.workspace.paths import Workspace
from tests.inference.bases import OURS, rewrite_metadata, trained_job
from tests.support import Job

CAPTIONS = [
    "drawing, stripes",
    "drawing, snow\n",
    "drawing",
    "drawing, circle, blue sky\r\n",
    "A fox is in a field.",
    None,
]
WRITES = ("write", "kill", "unwrite", "remove_ours")
CHANGES = ("add_label", "answer", "move", "swap", "copy", "retouch", "rename_tag", "move_library", "new_workspace")


class Killed(BaseException):
    pass


class Owner:
    """A library and its owner. Each step takes a number, which picks an image and all else that is left to chance."""

    def __init__(self, root, predictor):
        self.job = Job(root, 0, sources=[{"kind": "captions", "path": "pictures"}], tags=list(OURS))
        self.predictor = predictor
        self.folder = self.job.pictures
        self.steps = 0
        self.copied = set()  # The colours of the images that have copies.
        (self.folder / "sub").mkdir()
        for number, caption in enumerate(CAPTIONS):
            Image.new("RGB", (8, 8), (number, 0, 0)).save(self.folder / f"{number}.png")
            if caption:
                (self.folder / f"{number}.txt").write_bytes(caption.encode())
        (root / "tags.corrections.csv").write_text("tag,path,label,image\n")

    def do(self, step, number):
        self.steps += 1
        getattr(self, step)(number)

    def image(self, number):
        images = sorted(self.folder.rglob("*.png"))
        return images[number % len(images)]

    def pairs(self, image, other):
        return [(image.with_suffix(s), other.with_suffix(s)) for s in (".png", ".txt") if image.with_suffix(s).exists()]

    def write(self, number):
        """Each write has other heads."""
        manifest = jtp_dist.load_manifest(self.job.manifest)
        chance = random.Random(number)
        paths = [self.image(number)] if number % 4 == 3 else sorted(self.folder.rglob("*.png"))
        release = replace(self.predictor.published.release, workspace=Workspace.of(manifest))
        release.workspace.root.mkdir(exist_ok=True)
        predictor = replace(
            self.predictor,
            published=replace(self.predictor.published, manifest=manifest, release=release),
            images=[InputImage(str(path), hash_file(path)) for path in paths],
            score=lambda images: (
                Scored(*image, np.array([chance.choice([-9.0, 9]) for _ in OURS])) for image in images
            ),
        )
        with mock.patch.object(Predictor, "open", return_value=predictor):
            assert not jtp_dist.write_captions(manifest, paths if len(paths) == 1 else self.folder).refused

    def kill(self, number):
        """Write, and die at one of the renames, after which none takes place."""
        renames = itertools.count()
        rename = os.replace

        def dying(*paths):
            if next(renames) >= number % 14:
                raise Killed
            rename(*paths)

        with mock.patch.object(os, "replace", dying), mock.patch.object(ledger, "_WRITERS", 1):
            try:
                self.write(number)
            except Killed:
                return

    def unwrite(self, number):
        jtp_dist.unwrite_captions(self.job.manifest, self.folder, tags=OURS[: number % 3])

    def remove_ours(self, number):
        """The third tag is never the owner's."""
        caption = self.image(number).with_suffix(".txt")
        if caption.exists():
            caption.write_bytes(caption.read_bytes().replace(f", {OURS[2]}".encode(), b""))

    def add_label(self, number):
        caption = self.image(number).with_suffix(".txt")
        text = caption.read_bytes() if caption.exists() else b""
        if not text.startswith(b"A fox"):
            label = "stripes" if number % 5 == 0 and self.is_alone(self.image(number)) else f"note{self.steps}"
            caption.write_bytes(label.encode() + (b", " + text if text else b""))

    def is_alone(self, image):
        """Once an image has copies, a label that its owner adds may be indistinguishable from a copy of our tag."""
        with Image.open(image) as opened:
            return opened.getpixel((0, 0)) not in self.copied

    def answer(self, number):
        with (self.job.root / "tags.corrections.csv").open("a") as table:
            table.write(f"{OURS[number % 2]},,{('0', '1', 'undo')[number % 3]},{hash_file(self.image(number // 6))}\n")

    def move(self, number):
        for old, new in self.pairs(self.image(number), self.folder / f"sub/moved{self.steps}"):
            old.rename(new)

    def swap(self, number):
        first, second, spare = self.image(number), self.image(number + 1), self.folder / "spare"
        for source, target in ((first, spare), (second, first), (spare, second)):
            for old, new in self.pairs(source, target):
                old.rename(new)

    def copy(self, number):
        with Image.open(self.image(number)) as opened:
            self.copied.add(opened.getpixel((0, 0)))
        for old, new in self.pairs(self.image(number), self.folder / f"copy{self.steps}"):
            shutil.copy(old, new)

    def retouch(self, number):
        rewrite_metadata(self.image(number))

    def rename_tag(self, _):
        (self.job.root / "aliases.csv").write_text("antecedent,consequent\nstripes,lines\n")
        self.job.change(aliases="aliases.csv")
        for caption in self.folder.rglob("*.txt"):
            caption.write_bytes(caption.read_bytes().replace(b"stripes", b"lines"))

    def move_library(self, number):
        self.folder = (shutil.copytree if number % 2 else shutil.move)(
            self.folder, self.job.root / f"place{self.steps}"
        )
        self.job.change(sources=[{"kind": "captions", "path": self.folder.name}])

    def new_workspace(self, _):
        self.job.change(workspace=f"workspace{self.steps}")

    def as_read(self):
        """All that a run, `evaluate`, `scan` and the guards learn of the library."""
        library = read_library(jtp_dist.load_manifest(self.job.manifest))
        catalog = library.catalog
        return (
            catalog.hashes,
            [{label: index.any_of([label]).tolist() for label in index} for index in (catalog.having, catalog.unknown)],
            catalog.labelled[0].tolist(),
            catalog.corrections,
            [(source.images, source.labelled) for source in library.sources],
            library.skipped,
            library.examples,
            [warning.replace(str(self.job.root), "") for warning in library.warnings],
        )

    def captions(self):
        return {path.relative_to(self.folder): path.read_bytes() for path in self.folder.rglob("*.txt")}


@pytest.fixture(scope="module")
def predictor(tmp_path_factory):
    job = trained_job("hydra35", tmp_path_factory.getbasetemp(), False)
    return Predictor.open(jtp_dist.load_manifest(job.manifest), [job.pictures], PredictOptions(threshold=0.5), World())


@settings(max_examples=30)
@given(
    st.lists(
        st.tuples(st.sampled_from(["write", "kill", *WRITES, *CHANGES]), st.integers(0, 99)), min_size=4, max_size=10
    )
)
def test_no_write_changes_what_is_read_and_unwrite_restores_every_byte(tmp_path_factory, predictor, steps):
    plain, written = (Owner(tmp_path_factory.mktemp("library"), predictor) for _ in range(2))
    with mock.patch.object(files, "sync"):
        written.write(0)
        assert written.captions() != plain.captions()
        for step, number in steps:
            if step in WRITES:
                getattr(written, step)(number)
            else:
                plain.do(step, number)
                written.do(step, number)
            assert written.as_read() == plain.as_read()
        written.unwrite(0)
    assert written.captions() == plain.captions()
