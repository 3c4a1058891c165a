import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from jtp_dist.features.samples import Sample, narrow, sample_bytes
from jtp_dist.features.upload import download_sample, upload_sample

CPU = torch.device("cpu")


def features(patches, seed=0, width=64):
    """As in a real trunk, the channels differ widely in their means and their spreads."""
    generator = torch.Generator().manual_seed(seed)
    mean, spread = torch.randn(2, width, generator=generator)
    x = 5 * mean + spread.exp() * torch.randn(patches, width, generator=generator)
    return x.bfloat16(), torch.rand(patches, 4, generator=generator) + 0.1


def same(one, other):
    return one.arrays.keys() == other.arrays.keys() and all(
        np.array_equal(array, other.arrays[name]) for name, array in one.arrays.items()
    )


@pytest.mark.parametrize(("bits", "most"), [(16, 0), (8, 0.012), (4, 0.1)])
def test_each_width_has_its_size_and_its_error(bits, most):
    x, key_scale = features(300)
    sample = download_sample(x, key_scale, bits)
    assert sample.stored_bits == bits
    assert sum(array.nbytes for array in sample.arrays.values()) == sample_bytes(np.array(300), 64, 4, bits)
    found, found_scale = upload_sample(sample, CPU)
    assert (found.dtype, found_scale.dtype) == (torch.bfloat16, torch.float32)
    errors = (found.float() - x.float()) / x.float().std(0)
    assert errors.square().mean().sqrt() <= most
    assert errors.mean().abs() <= most / 20
    torch.testing.assert_close(found_scale, key_scale, rtol=1e-3, atol=0)


@settings(max_examples=25)
@given(st.integers(1, 200), st.integers(0, 1000))
def test_every_way_to_a_width_gives_the_same_sample(patches, seed):
    """Extraction narrows with torch, prune with NumPy, and a reader on its device."""
    x, key_scale = features(patches, seed)
    stored = {bits: download_sample(x, key_scale, bits) for bits in (16, 8, 4)}
    for wide, bits in ((16, 8), (16, 4), (8, 4)):
        assert same(narrow(stored[wide], bits), stored[bits])
        read = upload_sample(Sample(**stored[wide].arrays, bits=bits), CPU)
        assert all(map(torch.equal, read, upload_sample(stored[bits], CPU)))


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("x", [torch.zeros(5, 8), torch.full((1, 8), 3.0), torch.eye(8) * 1e6, torch.eye(8) * 1e-20])
def test_constant_huge_and_tiny_features_come_back_finite_and_near(x, bits):
    found, _ = upload_sample(download_sample(x.bfloat16(), torch.ones(len(x), 1), bits), CPU)
    assert (found.float() - x).abs().max() <= 0.12 * x.abs().max() + 1e-7
