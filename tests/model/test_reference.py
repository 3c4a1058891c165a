"""Agreement with what the published clients compute, on the two tiny bases of the reference data."""

import csv
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file

from jtp_dist.bench import baselines
from jtp_dist.kernels.pool_attention import Batch
from jtp_dist.kernels.pool_attention_cpu import BatchByImage
from jtp_dist.kernels.ragged import TorchRagged
from jtp_dist.manifest.settings import Recipe
from jtp_dist.model.base import Base
from jtp_dist.model.extension import Extension
from jtp_dist.model.pool import Pool
from jtp_dist.model.trunk import Trunk
from jtp_dist.model.unfolded import UnfoldedPool
from jtp_dist.model.weights import Weights

REFERENCE = Path(__file__).parents[1] / "fixtures" / "reference"
CPU = torch.device("cpu")
both_bases = pytest.mark.parametrize("name", ["jtp3", "hydra35"])
both_batches = pytest.mark.parametrize("kind", [Batch, BatchByImage])


@cache
def weights(name):
    return Weights(Base.open(REFERENCE / name / "base.safetensors"), CPU)


@cache
def trunk(name):
    return Trunk(weights(name), torch.float32)


@cache
def pixels(name):
    return {path.stem: np.array(Image.open(path)) for path in sorted((REFERENCE / name / "pixels").iterdir())}


@cache
def features(name):
    """All of the images in one batch, so that any leak between them shows."""
    images = pixels(name)
    lengths = [image.size // 768 for image in images.values()]
    return dict(zip(images, trunk(name)(list(images.values())).split(lengths), strict=True))


def batch_of(kind, name, images, dtype=torch.float32):
    x = F.pad(torch.cat(images), (0, 0, 0, 128))
    lengths = torch.tensor([len(image) for image in images])
    return kind(TorchRagged(x.to(dtype), lengths.cumsum(0) - lengths, lengths, 128), trunk(name).key_scale(x))


def heads_and_logits(name):
    example = Extension.load(REFERENCE / name / "extension-v2.safetensors", 2, weights(name).base)
    with (REFERENCE / name / "logits.csv").open() as file:
        rows = {image: list(map(float, logits)) for image, *logits in list(csv.reader(file))[1:]}
    heads = torch.cat([weights(name).built_in_heads.float(), torch.from_numpy(example.head)[None]])
    return heads, torch.tensor([rows[image] for image in features(name)])


def as_head(query, outputs):
    return torch.cat([query.view(1, -1), outputs.view(query.numel(), -1).T])


def reference_step(name):
    step = load_file(REFERENCE / name / "step.safetensors")
    images = list(step["features"].float().split(step["lengths"].tolist()))
    return step, images, as_head(step["q"], step["out"]).requires_grad_(), as_head(step["grad_q"], step["grad_out"])


def assert_within(found, wanted, tolerance):
    torch.testing.assert_close(found, wanted, atol=tolerance, rtol=0)


@both_bases
def test_features_agree(name):
    wanted = load_file(REFERENCE / name / "features.safetensors")
    assert_within(features(name), {image: x.float() for image, x in wanted.items()}, 5e-3)


@both_bases
def test_features_in_bf16_stay_near(name):
    found = Trunk(weights(name), torch.bfloat16)(list(pixels(name).values()))
    wanted = torch.cat(list(features(name).values()))
    assert (found - wanted).norm() / wanted.norm() < 0.01


@pytest.mark.parametrize("grid", [(1, 1), (7, 1), (1, 40), (16, 16), (3, 33)])
def test_positions_agree_with_pillow_on_any_grid(grid):
    table = weights("jtp3").get("embeds.pos_embed")[0]
    planes = [Image.fromarray(plane.contiguous().numpy()) for plane in table.unbind(2)]
    wanted = np.stack([np.array(plane.resize(grid[::-1], Image.Resampling.BILINEAR)) for plane in planes], 2)
    assert_within(trunk("jtp3").positions(grid), torch.from_numpy(wanted).flatten(0, 1), 1e-5)


@both_bases
@both_batches
def test_folded_logits_agree(name, kind):
    heads, wanted = heads_and_logits(name)
    batch = batch_of(kind, name, list(features(name).values()))
    assert_within(Pool(weights(name), torch.float32).logits(heads[None], batch)[0], wanted, 1e-3)


@both_bases
def test_unfolded_logits_equal_folded_ones(name):
    (heads, _), pool, images = heads_and_logits(name), Pool(weights(name), torch.float32), [*features(name).values()]
    unfolded = UnfoldedPool(pool)
    found = torch.stack([unfolded.logits(heads, image) for image in images])
    assert_within(found, pool.logits(heads[None], batch_of(Batch, name, images))[0], 1e-4)


@both_bases
def test_pooled_vectors_are_what_the_output_weights_see(name):
    (heads, wanted), pool = heads_and_logits(name), Pool(weights(name), torch.float32)
    pooled = pool.pooled(heads[None, :, 0], batch_of(Batch, name, list(features(name).values())))[0]
    y = torch.einsum("icp,crp->ric", pooled, heads[:, 1:])
    assert_within(F.silu(y[0]) * y[1] if name == "jtp3" else y[0], wanted, 1e-3)


@both_bases
@both_batches
def test_a_step_agrees(name, kind):
    (step, images, trained, gradient), pool = reference_step(name), Pool(weights(name), torch.float32)
    assert_within(trunk(name).key_scale(step["features"]), step["key_scale"], 1e-4)
    logits = pool.logits(pool.served(trained)[None, None], batch_of(kind, name, images)).flatten()
    loss = F.binary_cross_entropy_with_logits(logits, step["targets"])
    assert_within([logits, loss, *torch.autograd.grad(loss, trained)], [step["logits"], step["loss"], gradient], 1e-4)


@both_bases
@both_batches
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_step_in_half_precision_points_the_same_way(name, kind, dtype):
    (step, images, trained, gradient), pool = reference_step(name), Pool(weights(name), dtype)
    logits = pool.logits(pool.served(trained)[None, None], batch_of(kind, name, images, dtype)).flatten()
    (found,) = torch.autograd.grad(F.binary_cross_entropy_with_logits(logits, step["targets"]), trained)
    torch.testing.assert_close(logits, step["logits"], atol=0.03, rtol=0.03)
    assert F.cosine_similarity(found, gradient).min() > 0.999


@both_bases
def test_the_baselines_of_the_benchmarks_agree_too(name):
    (step, images, trained, gradient), base = reference_step(name), weights(name).base
    optimizer = baselines.PlainScheduleFree(trained.detach(), Recipe())
    pool = baselines.PlainPool(base, CPU, torch.float32)
    assert_within(baselines.plain_step(pool, optimizer, *baselines.pad(images, 128), step["targets"]), gradient, 1e-4)
    found = baselines.PlainTrunk(base, CPU, torch.float32)(list(pixels(name).values()), 128)
    assert_within(found, list(features(name).values()), 1e-3)


@pytest.mark.parametrize(("name", "version"), [("jtp3", 1), ("jtp3", 2), ("hydra35", 2)])
def test_an_extension_is_written_in_the_clients_layout(name, version, tmp_path):
    base, wanted, found = weights(name).base, REFERENCE / name / f"extension-v{version}.safetensors", tmp_path / "ours"
    example = Extension.load(REFERENCE / name / "extension-v2.safetensors", 2, base)
    found.write_bytes(example.dumps(version, base.architecture, base.title, base.sizes.attention_heads))
    assert_within(load_file(found), load_file(wanted), 0)
    assert safe_open(found, "pt").metadata() == safe_open(wanted, "pt").metadata()
    assert np.array_equal(Extension.load(wanted, version, base).head, example.head)
