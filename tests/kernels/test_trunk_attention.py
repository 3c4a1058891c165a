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


def test_the_start_up_comparison_notices_attention_that_is_wrong_only_on_long_images():
    def first_patches_only(lengths, device):
        return trunk_attention.attention_by_image([p for n in lengths for p in (n // 512 * 512, n % 512) if p], device)

    arguments = torch.device("cpu"), torch.bfloat16, 1, 8
    trunk_attention.compare(trunk_attention.attention_by_image, *arguments)
    with pytest.raises(AssertionError, match="1000 patches"):
        trunk_attention.compare(first_patches_only, *arguments)
