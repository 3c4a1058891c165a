"""The frozen trunk: pixels to features, for images laid end to end without padding."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from jtp_dist.images.grid import PATCH
from jtp_dist.kernels.trunk_attention import choose_attention
from jtp_dist.kernels.trunk_norm import choose_add_and_norm
from jtp_dist.model.architecture import EPS
from jtp_dist.model.base import PATCH_NUMBERS, Base
from jtp_dist.model.weights import FrozenLinear, Weights
from jtp_dist.runtime.compute import upload

# Adds its second argument to the residual stream, in place, and returns the layer norm of the sum.
Norm = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Block:
    norm1: Norm
    qkv: FrozenLinear
    proj: FrozenLinear
    norm2: Norm
    fc1: FrozenLinear
    fc2: FrozenLinear


class Trunk:
    """Products run in the compute type. The residual stream stays in float32, so rounding does not pile up."""

    def __init__(self, weights: Weights, dtype: torch.dtype) -> None:
        # On the trunk's many rows, and without AVX-512, BLAS multiplies float32 a sixth faster than oneDNN.
        prepack = dtype != torch.float32 or torch.backends.cpu.get_cpu_capability() != "AVX2"
        add_and_norm = choose_add_and_norm(weights.device, dtype, weights.base.sizes.width)

        def linear(name: str, gelu: bool = False) -> FrozenLinear:
            return FrozenLinear(weights.get(f"{name}.weight", dtype), weights.get(f"{name}.bias", dtype), gelu, prepack)

        def norm(name: str, output_type: torch.dtype = dtype) -> Norm:
            weight, bias = weights.get(f"{name}.weight"), weights.get(f"{name}.bias")
            return lambda x, update: add_and_norm(x, update, weight, bias, EPS, output_type)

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
        self._norm = norm("norm", torch.float32)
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
        update = self._embed(upload(np.concatenate(patches), self.device).div(127.5).sub_(1))
        attend = self._attention([len(image) for image in patches], self.device)
        for block in self._blocks:
            update = block.proj(attend(block.qkv(block.norm1(x, update)).unflatten(1, (3, self._heads, -1))).flatten(1))
            update = block.fc2(block.fc1(block.norm2(x, update)))
        return self._norm(x, update)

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
