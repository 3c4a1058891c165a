import pytest
import torch

from jtp_dist.kernels import trunk_attention


@pytest.mark.parametrize("at_once", [1, 2 * 70**2, 2**21])
@pytest.mark.parametrize("heads", [3, 4])
def test_attention_by_products_equals_the_fused_one(monkeypatch, heads, at_once):
    monkeypatch.setattr(trunk_attention, "_SCORES_FOR_A_THREAD", at_once)
    lengths, cpu = (1, 70, 33), torch.device("cpu")
    qkv = torch.randn(sum(lengths), 3, heads, 8, generator=torch.Generator().manual_seed(0))
    wanted = trunk_attention.attention_by_image(lengths, cpu)(qkv)
    torch.testing.assert_close(trunk_attention.attention_by_products(lengths, cpu)(qkv), wanted)


@pytest.mark.parametrize("score", [-500, -100, -50, 50, 100, 500])
def test_attention_by_products_takes_scores_beyond_the_range_of_an_exponential(score):
    cpu = torch.device("cpu")
    qkv = torch.randn(70, 3, 4, 16, generator=torch.Generator().manual_seed(0))
    qkv[:, 1, 2, 0] = 4  # In one head, one query's scores are all moved by `score`.
    qkv[5, 0, 2, 0] = score
    wanted = trunk_attention.attention_by_image([70], cpu)(qkv)
    torch.testing.assert_close(trunk_attention.attention_by_products([70], cpu)(qkv), wanted, atol=1e-4, rtol=0)


@pytest.mark.skipif(not torch.cuda.is_available() or torch.cuda.get_device_capability()[0] < 8, reason="needs a GPU")
def test_flash_attention_equals_a_plain_softmax():
    trunk_attention.compare(trunk_attention.attention_in_one_launch, torch.device("cuda"), torch.bfloat16, 16, 72)


def test_attention_by_products_equals_a_plain_softmax_in_bf16():
    trunk_attention.compare(trunk_attention.attention_by_products, torch.device("cpu"), torch.bfloat16, 2, 72)


def test_the_start_up_comparison_notices_attention_that_is_wrong_only_on_long_images():
    def first_patches_only(lengths, device):
        return trunk_attention.attention_by_image([p for n in lengths for p in (n // 512 * 512, n % 512) if p], device)

    arguments = torch.device("cpu"), torch.bfloat16, 1, 8
    trunk_attention.compare(trunk_attention.attention_by_image, *arguments)
    with pytest.raises(AssertionError, match="1000 patches"):
        trunk_attention.compare(first_patches_only, *arguments)
