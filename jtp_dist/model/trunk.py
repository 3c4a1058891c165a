"""The frozen trunk: pixels to features, for images laid end to end without padding."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from jtp_dist.images.grid import PATCH
from jtp_dist.kernels.trunk_attention import choose_attention
from jtp_dist.model.architecture import EPS
from jtp_dist.model.base import PATCH_NUMBERS, Base
from jtp_dist.model.weights import FrozenLinear, Weights
from jtp_dist.runtime.compute import upload


@dataclass(frozen=True)
class Block:
    norm1: Callable[[Tensor], Tensor]
    qkv: FrozenLinear
    proj: FrozenLinear
    norm2: Callable[[Tensor], Tensor]
    fc1: FrozenLinear
    fc2: FrozenLinear


class Trunk:
    """Products run in the compute type. The residual stream stays in float32, so rounding does not pile up."""

    def __init__(self, weights: Weights, dtype: torch.dtype) -> None:
        # On the trunk's many rows, and without AVX-512, BLAS multiplies float32 a sixth faster than oneDNN.
        prepack = dtype != torch.float32 or torch.backends.cpu.get_cpu_capability() != "AVX2"

        def linear(name: str, gelu: bool = False) -> FrozenLinear:
            return FrozenLinear(weights.get(f"{name}.weight", dtype), weights.get(f"{name}.bias", dtype), gelu, prepack)

        def norm(name: str) -> Callable[[Tensor], Tensor]:
            weight, bias = weights.get(f"{name}.weight"), weights.get(f"{name}.bias")
            return partial(F.layer_norm, normalized_shape=weight.shape, weight=weight, bias=bias, eps=EPS)

        base, self.device = weights.base, weights.device
        self._heads, self._pool_heads = base.trunk_heads, base.sizes.attention_heads
        self._embed = linear("embeds.proj")
        self._positions = weights.get("embeds.pos_embed")[0]
        self._blocks = [
            Block(
                norm(f"{at}.norm1"),
                linear(f"{at}.attn.qkv"),
                linear(f"{at}.attn.proj"),
                norm(f"{at}.norm2"),
                linear(f"{at}.mlp.fc1", gelu=True),
                linear(f"{at}.mlp.fc2"),
            )
            for at in (f"blocks.{number}" for number in range(base.sizes.blocks))
        ]
        self._norm = norm("norm")
        self._keys = FrozenLinear(weights.keys_and_values(dtype)[0].flatten(0, 1), prepack=prepack)
        self._attention = choose_attention(self.device, dtype, self._heads, base.sizes.width // self._heads)

    @classmethod
    def load(cls, base: Base, device: torch.device, dtype: torch.dtype) -> "Trunk":
        return cls(Weights(base, device), dtype)

    @torch.no_grad()
    def __call__(self, images: Sequence[np.ndarray]) -> Tensor:
        """Images, each uint8 [height, width, 3] on the grid, to their features end to end: float32 [patches, width]."""
        grids = [(image.shape[0] // PATCH, image.shape[1] // PATCH) for image in images]
        patches = [
            image.reshape(rows, PATCH, columns, PATCH, 3).swapaxes(1, 2).reshape(-1, PATCH_NUMBERS)
            for image, (rows, columns) in zip(images, grids, strict=True)
        ]
        x = torch.cat([self.positions(grid) for grid in grids])
        x += self._embed(upload(np.concatenate(patches), self.device).div(127.5).sub_(1))
        attend = self._attention([len(image) for image in patches], self.device)
        for block in self._blocks:
            x += block.proj(attend(block.qkv(block.norm1(x)).unflatten(1, (3, self._heads, -1))).flatten(1))
            x += block.fc2(block.fc1(block.norm2(x)))
        return self._norm(x)

    def key_scale(self, features: Tensor) -> Tensor:
        """What the pool's key normalisation multiplies by: float32 [patches, pool heads]. No head changes it."""
        keys = self._keys(features).unflatten(1, (self._pool_heads, -1))
        return keys.float().square_().mean(2).add_(EPS).rsqrt_()

    def positions(self, grid: tuple[int, int]) -> Tensor:
        """The position embedding, resized to a grid: [patches, width]."""
        rows, columns = (_resizing(len(self._positions), side, self.device) for side in grid)
        return (rows @ (columns @ self._positions).flatten(1)).view(-1, self._positions.shape[2])


@cache
def _resizing(before: int, after: int, device: torch.device) -> Tensor:
    """Antialiased bilinear resizing along one side, as a matrix [after, before].

    Two products cost far less than `interpolate` on every channel, which on a CPU also gets a single column wrong.
    """
    identity = torch.eye(before)[None, None]
    return upload(F.interpolate(identity, (after, before), mode="bilinear", antialias=True)[0, 0].numpy(), device)
