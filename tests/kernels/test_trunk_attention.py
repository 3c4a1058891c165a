import pytest
import torch

from jtp_dist.kernels import trunk_attention


@pytest.mark.parametrize("at_once", [1, 2**21])
@pytest.mark.parametrize("heads", [3, 4])
def test_attention_by_products_equals_the_fused_one(monkeypatch, heads, at_once):
    monkeypatch.setattr(trunk_attention, "_SCORES_AT_ONCE", at_once)
    lengths, cpu = (1, 70, 33), torch.device("cpu")
    qkv = torch.randn(sum(lengths), 3, heads, 8, generator=torch.Generator().manual_seed(0))
    wanted = trunk_attention.attention_by_image(lengths, cpu)(qkv)
    torch.testing.assert_close(trunk_attention.attention_by_products(lengths, cpu)(qkv), wanted)
