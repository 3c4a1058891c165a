"""A pass gives each request its own images' results, whatever the width of the cache and the way of attending."""

import numpy as np
import pytest
import torch

from jtp_dist.bench import workload
from jtp_dist.errors import Damaged
from jtp_dist.features.passes import Passes
from jtp_dist.features.scorer import Scorer
from jtp_dist.features.store import FeatureStore
from jtp_dist.features.upload import upload_sample
from jtp_dist.kernels.agreement import TOLERANCES, relative_error
from jtp_dist.manifest.settings import TrainSettings
from jtp_dist.model.base import Base
from jtp_dist.runtime.world import LocalRank
from tests.support import FIXTURES

BASE = Base.open(FIXTURES / "reference" / "hydra35" / "base.safetensors")
IMAGES = workload.image_names(40)
REQUESTS = [IMAGES[30:5:-1], [], IMAGES[3:20], IMAGES[::3]]


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cache")
    workload.store(folder, BASE, np.random.default_rng(0).integers(1, 65, len(IMAGES)).tolist())
    return folder


def passes_over(read, budget=0):
    return Passes(read, Scorer(BASE, 64, LocalRank("cpu"), TrainSettings()).layout("fp32"), budget)


@pytest.mark.parametrize("by_image", [False, True])
@pytest.mark.parametrize("bits", [16, 8, 4])
def test_each_kind_of_attention_equals_plain_arithmetic_on_the_decoded_features(cache, bits, by_image, monkeypatch):
    monkeypatch.setattr("jtp_dist.kernels.pool_attention_cpu._MIN_ELEMENTS", 0 if by_image else 10**9)
    store = FeatureStore(cache, bits=bits)
    generator = torch.Generator().manual_seed(0)
    heads, width = BASE.sizes.attention_heads, BASE.sizes.width
    u = torch.randn(len(REQUESTS), heads, width, generator=generator) / width**0.5
    factors = torch.rand(len(REQUESTS), 2, heads, generator=generator) + 0.5

    def work(asked):
        own, batch = u[asked.requests], asked.batch
        means = batch.mean().expand(-1, own.shape[1], -1)
        found = batch.attend_sharpened(own, factors[asked.requests]), batch.attend(own), means
        found += batch.attend_plainly(own[:, :, 0]), batch.peak(own[:, :, 0])[..., None]
        return torch.cat([part.flatten(2) for part in found], 2)

    def plainly(image, number):
        x, key_scale = upload_sample(store.read(image), torch.device("cpu"))
        x = x.float()
        scores = u[number] @ x.T
        scaled, weights = scores * key_scale.T, scores[0].softmax(0)
        found = (scaled * factors[number, :, :, None]).softmax(2) @ x, scaled.softmax(1) @ x, x.mean(0)
        found += weights @ x, weights @ scores[0]
        return torch.cat([part.flatten() for part in found])

    for number, found in enumerate(passes_over(store.read).run(REQUESTS, work)):
        assert len(found) == len(REQUESTS[number])
        for image, own in zip(REQUESTS[number], found, strict=True):
            # Straight from the codes, the features are not rounded to bf16.
            torch.testing.assert_close(
                own, plainly(image, number), rtol=0, atol=0.03 if by_image and bits == 8 else 1e-4
            )


@pytest.mark.parametrize(("bits", "budget", "reads"), [(16, 2**30, 2), (8, 0, 2), (8, 2**30, 1)])
def test_a_pass_reads_an_image_once_and_holds_only_what_it_had_to_narrow(cache, bits, budget, reads):
    store, read = FeatureStore(cache, bits=bits), []
    passes = passes_over(lambda image: read.append(image) or store.read(image), budget)
    for _ in range(2):
        passes.run(REQUESTS, lambda asked: asked.requests)
    assert sorted(read) == sorted(reads * list({image for images in REQUESTS for image in images}))


def test_an_error_in_a_thread_reaches_the_caller_and_leaves_torch_its_threads():
    def read(image):
        raise Damaged("a shard is damaged")

    torch.set_num_threads(2)
    try:
        with pytest.raises(Damaged):
            passes_over(read).run(REQUESTS, lambda asked: asked.requests)
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(1)


@pytest.mark.parametrize("lengths", [[1], [1, 2, 33]])
def test_products_in_bf16_or_int8_work_on_images_of_a_few_patches(lengths, tmp_path, monkeypatch):
    monkeypatch.setattr("jtp_dist.kernels.pool_attention_cpu._MIN_ELEMENTS", 0)
    store = workload.store(tmp_path, BASE, lengths, bits=8)
    scorer = Scorer(BASE, 64, LocalRank("cpu"), TrainSettings())
    u = torch.randn(BASE.sizes.attention_heads, BASE.sizes.width, generator=torch.Generator().manual_seed(0)) / 10

    def attended(precision):
        passes = Passes(store.read, scorer.layout(precision), 0)

        def work(asked):
            own = u.to(passes.dtype).expand(asked.batch.count, 1, -1, -1)
            return torch.cat([asked.batch.attend(own)[:, 0], asked.batch.attend_plainly(own[:, :, 0])], 1)[:, None]

        return passes.run([IMAGES[: len(lengths)]], work)[0].float()

    assert relative_error(attended("bf16"), attended("fp32")) < TOLERANCES[torch.bfloat16]
