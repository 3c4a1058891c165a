from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch

from jtp_dist.bench import workload
from jtp_dist.features.passes import Passes
from jtp_dist.features.scorer import Scorer
from jtp_dist.features.store import FeatureStore
from jtp_dist.manifest.settings import TrainSettings
from jtp_dist.model.base import Base
from jtp_dist.runtime.world import LocalRank
from jtp_dist.training.packs import PackTrainer
from jtp_dist.training.screen import Draw, Search
from jtp_dist.training.starts import start
from jtp_dist.training.steps.stepper import Stepper

REFERENCE = Path(__file__).parents[1] / "fixtures" / "reference"


@dataclass(frozen=True)
class Library:
    """A tiny base, and shards of random features for images of unequal lengths."""

    base: Base
    store: FeatureStore
    images: list[str]

    def scorer(self, device="cpu"):
        scorer = Scorer(self.base, 64, LocalRank("cpu"), TrainSettings())
        scorer.device = torch.device(device)
        return scorer

    def trainer(self, budget=2**30, device="cpu"):
        return PackTrainer(self.scorer(device), self.store, budget)

    def features(self, precision="fp32", at_once=0, budget=2**30, device="cpu"):
        return self.scorer(device).load(self.store, self.images, precision, at_once, budget)

    def started(self, tasks, device="cpu"):
        """The tasks' runs before their first step."""
        scorer, precision = self.scorer(device), tasks[0].tag.precision
        passes = Passes(self.store.read, scorer.layout(precision), 0)
        stepper = Stepper(scorer, self.store, precision, 2**30, lambda _: True)
        tags = [start(task, Search(Draw.of_all(task), None), stepper.pool, passes, stepper.logits) for task in tasks]
        for tag in tags:
            tag.whitening = torch.eye(self.base.sizes.pooled, dtype=stepper.pool.dtype, device=device)
        return stepper.begin(tags, passes)

    def task(self, folder, name="fox", first=0, count=24, **settings):
        """Trains on `count` images from `first` on, 4 at a time, and validates on the last 8."""
        settings = {"batch": 4, "lr": 1e-3, "warmup_steps": 3, "max_epochs": 3, "precision": "fp32"} | settings
        return workload.task(folder, name, self.images[first : first + count], self.images[-8:], **settings)


@pytest.fixture(scope="session")
def libraries(tmp_path_factory):
    lengths = np.random.default_rng(0).integers(1, 65, 200).tolist()
    bases = {name: Base.open(REFERENCE / name / "base.safetensors") for name in ("jtp3", "hydra35")}
    folder = tmp_path_factory.mktemp("libraries")
    images = workload.image_names(len(lengths))
    return {name: Library(base, workload.store(folder / name, base, lengths), images) for name, base in bases.items()}


@pytest.fixture
def library(libraries):
    return libraries["jtp3"]


@pytest.fixture(params=["jtp3", "hydra35"])
def each_library(libraries, request):
    return libraries[request.param]


@pytest.fixture(params=["gathered", "by_image"])
def each_attention(request, monkeypatch):
    """Tiny images are gathered. This sends them the way of large ones too."""
    if request.param == "by_image":
        monkeypatch.setattr("jtp_dist.kernels.pool_attention_cpu._MIN_ELEMENTS", 0)
