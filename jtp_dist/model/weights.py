"""A base's tensors in torch, and the frozen linear layer that the trunk and the pool are made of."""

from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from safetensors import safe_open
from torch import Tensor

from jtp_dist.model.base import KEYS_AND_VALUES, Base, unwrapped


class Weights:
    """Reads each tensor when it is asked for."""

    def __init__(self, base: Base, device: torch.device) -> None:
        self.base, self.device = base, device
        self._file = safe_open(base.path, "pt")
        self._names = {unwrapped(name): name for name in self._file.keys()}  # noqa: SIM118 (not a dict)

    def get(self, name: str, dtype: torch.dtype = torch.float32) -> Tensor:
        return self._file.get_tensor(self._names[name]).to(self.device, dtype)

    def keys_and_values(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """The key and the value projection, each [attention heads, head size, width]."""
        keys, values = self.get(KEYS_AND_VALUES, dtype).unflatten(0, (2, self.base.sizes.attention_heads, -1))
        return keys, values

    @cached_property
    def built_in_heads(self) -> Tensor:
        """The heads of the base's own tags: bf16 [tags, rows, pooled]."""
        queries = self.get("attn_pool.q", torch.bfloat16).transpose(0, 1).flatten(1)
        stored = self.base.architecture.built_in_outputs
        bits = self.get(stored.name, torch.bfloat16).view(torch.int16).cpu().numpy()
        outputs = torch.from_numpy(stored.from_stored(bits)).view(torch.bfloat16).to(self.device)
        return torch.cat([queries[:, None], outputs], 1)


class FrozenLinear:
    """A linear layer whose weights never change. Gradients flow to its input alone.

    On a CPU, oneDNN rearranges a weight matrix at every product, which for a few rows costs more than the product.
    So it is rearranged once, through the operators that torch's own compiler uses for frozen weights.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None = None, gelu: bool = False, prepack: bool = True) -> None:
        self._bias, self._gelu, self.dtype = bias, gelu, weight.dtype
        self._prepacked = prepack and _can_prepack(weight)
        self._weight = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 128) if self._prepacked else weight

    def __call__(self, x: Tensor) -> Tensor:
        """[..., inputs] to [..., outputs], in the weight's type."""
        x = x.to(self.dtype)
        return _FrozenProduct.apply(x, self) if x.requires_grad else self.product(x)

    def product(self, x: Tensor) -> Tensor:
        if self._prepacked:
            after, form = ("gelu", "tanh") if self._gelu else ("none", "")
            return torch.ops.mkldnn._linear_pointwise(x.contiguous(), self._weight, self._bias, after, [], form)
        x = F.linear(x, self._weight, self._bias)
        return F.gelu(x, approximate="tanh") if self._gelu else x

    @cached_property
    def transposed(self) -> "FrozenLinear":
        assert not self._gelu, "only the trunk has GELU, and nothing is trained through it"
        other = FrozenLinear((self._weight.to_dense() if self._prepacked else self._weight).T)
        if self._bias is None:
            other.transposed = self
        return other


def _can_prepack(weight: Tensor) -> bool:
    if (
        weight.device.type != "cpu"
        or not torch.backends.mkldnn.is_available()
        or torch.ops.mkldnn._is_mkldnn_acl_supported()
    ):
        return False
    if weight.dtype == torch.bfloat16:
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return weight.dtype == torch.float32


class _FrozenProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: FrozenLinear) -> Tensor:
        ctx.layer = layer
        return layer.product(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.layer.transposed.product(gradient), None
