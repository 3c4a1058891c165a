"""The straightforward way, in plain PyTorch: padded batches, fused attention and autograd.

It shares no arithmetic with the rest of the package, so the tests use it as a second opinion too.
"""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor

from jtp_dist.manifest.settings import Recipe
from jtp_dist.model.architecture import EPS
from jtp_dist.model.base import Base
from jtp_dist.model.bases import jtp3


def _load(base: Base, prefix: tuple[str, ...], device: torch.device, dtype: torch.dtype) -> dict[str, Tensor]:
    return {name: t.to(device, dtype) for name, t in load_file(base.path).items() if name.startswith(prefix)}


def pad(images: Sequence[Tensor], length: int) -> tuple[Tensor, Tensor]:
    """[images, length, width], and which of its rows are patches."""
    x = images[0].new_zeros(len(images), length, images[0].shape[1])
    valid = torch.zeros(x.shape[:2], dtype=torch.bool, device=x.device)
    for number, image in enumerate(images):
        x[number, : len(image)], valid[number, : len(image)] = image, True
    return x, valid


class PlainPool:
    def __init__(self, base: Base, device: torch.device, dtype: torch.dtype) -> None:
        self._weights, self._dtype = _load(base, ("attn_pool.",), device, dtype), dtype
        self._is_jtp3, self._heads, self._size = (
            base.architecture is jtp3.ARCHITECTURE,
            base.sizes.attention_heads,
            base.sizes.head_size,
        )

    def logits(self, trained: Tensor, x: Tensor, valid: Tensor) -> Tensor:
        """One head's trained weights [rows, pooled] on a padded batch: float32 [images]."""
        keys, values = self._linear("kv", x).unflatten(2, (2, self._heads, self._size)).unbind(2)
        keys, values = self._rms(keys).transpose(1, 2), values.transpose(1, 2)

        def attend(q: Tensor) -> Tensor:
            return F.scaled_dot_product_attention(q.to(self._dtype), keys, values, valid[:, None, None]).flatten(1)

        q = trained[0].view(1, self._heads, 1, self._size).expand(len(x), -1, -1, -1)
        if self._is_jtp3:
            y = attend(self._rms(q))
            norm = self._weights["attn_pool.ff_norm.weight"], self._weights["attn_pool.ff_norm.bias"]
            a, b = self._linear("ff_in", F.layer_norm(y, y.shape[1:], *norm, EPS)).chunk(2, 1)
            a, b = trained[1:] @ (y + self._linear("ff_out", F.silu(a) * b)).float().T
            return F.silu(a) * b
        y = self._feed_forward("ff", attend(q))
        y = y + self._linear(
            "mid_blocks.0.o_proj", attend(self._rms(self._linear("mid_blocks.0.q_proj", y).view_as(q)))
        )
        return self._feed_forward("mid_blocks.0.ff", y).float() @ trained[1]

    def exported(self, trained: Tensor) -> Tensor:
        """As an extension file holds them: in bf16, and JTP-3's query normalised."""
        query = self._rms(trained[0].view(self._heads, -1)).flatten() if self._is_jtp3 else trained[0]
        return torch.cat([query[None], trained[1:]]).bfloat16().float()

    def _feed_forward(self, name: str, y: Tensor) -> Tensor:
        a, b = self._linear(f"{name}.proj_in", F.layer_norm(y, y.shape[1:], eps=EPS)).chunk(2, 1)
        return y + self._linear(f"{name}.proj_out", F.softplus(a) * b)

    def _linear(self, name: str, x: Tensor) -> Tensor:
        return F.linear(x, self._weights[f"attn_pool.{name}.weight"])

    def _rms(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, (self._size,), eps=EPS)


class PlainScheduleFree:
    """Gradients are taken at y, and x is served."""

    def __init__(self, start: Tensor, recipe: Recipe) -> None:
        self.x, self.y, self._z, self._v = start.clone(), start.clone(), start.clone(), torch.zeros_like(start)
        self._recipe, self._t, self._squared_rates = recipe, 0, 0.0

    def step(self, gradient: Tensor) -> None:
        r, self._t = self._recipe, self._t + 1
        rate = r.lr * min(1, self._t / max(r.warmup_steps, 1))
        self._squared_rates += rate**2
        self._v = r.beta2 * self._v + (1 - r.beta2) * gradient**2
        self._z -= rate * (gradient / ((self._v / (1 - r.beta2**self._t)).sqrt() + 1e-8) + r.weight_decay * self.y)
        c = min(1, (1 - r.beta1) * r.beta1_c * rate**2 / self._squared_rates)
        self.x = (1 - c) * self.x + c * self._z
        self.y = (1 - r.beta1) * self._z + r.beta1 * self.x


def gradient(pool: PlainPool, trained: Tensor, x: Tensor, valid: Tensor, targets: Tensor) -> Tensor:
    trained = trained.detach().requires_grad_()
    return torch.autograd.grad(F.binary_cross_entropy_with_logits(pool.logits(trained, x, valid), targets), trained)[0]


def plain_step(pool: PlainPool, optimizer: PlainScheduleFree, x: Tensor, valid: Tensor, targets: Tensor) -> Tensor:
    """Returns the gradient."""
    found = gradient(pool, optimizer.y, x, valid, targets)
    optimizer.step(found)
    return found


class PlainTrunk:
    def __init__(self, base: Base, device: torch.device, dtype: torch.dtype) -> None:
        self._weights = _load(base, ("embeds.", "blocks.", "norm."), device, dtype)
        self._base, self._device, self._dtype = base, device, dtype

    @torch.no_grad()
    def __call__(self, images: Sequence[np.ndarray], length: int) -> list[Tensor]:
        """Each image's features, from one batch that is padded to `length`."""
        patches, positions = zip(*map(self._patches_and_positions, images), strict=True)
        x, valid = pad(patches, length)
        x = self._linear("embeds.proj", x) + pad(positions, length)[0]
        for at in (f"blocks.{number}" for number in range(self._base.sizes.blocks)):
            qkv = self._linear(f"{at}.attn.qkv", self._norm(f"{at}.norm1", x))
            q, k, v = qkv.unflatten(2, (3, self._base.trunk_heads, -1)).permute(2, 0, 3, 1, 4)
            attended = F.scaled_dot_product_attention(q, k, v, valid[:, None, None])
            x += self._linear(f"{at}.attn.proj", attended.transpose(1, 2).flatten(2))
            hidden = F.gelu(self._linear(f"{at}.mlp.fc1", self._norm(f"{at}.norm2", x)), approximate="tanh")
            x += self._linear(f"{at}.mlp.fc2", hidden)
        return [features[: len(own)] for features, own in zip(self._norm("norm", x), patches, strict=True)]

    def _patches_and_positions(self, image: np.ndarray) -> tuple[Tensor, Tensor]:
        grid = image.shape[0] // 16, image.shape[1] // 16
        pixels = torch.tensor(image, device=self._device) / 127.5 - 1
        patches = pixels.view(grid[0], 16, grid[1], 16, 3).transpose(1, 2).flatten(2).flatten(0, 1)
        table = self._weights["embeds.pos_embed"].float().permute(0, 3, 1, 2)
        positions = F.interpolate(table, grid, mode="bilinear", antialias=True)[0].flatten(1).T
        return patches.to(self._dtype), positions.to(self._dtype)

    def _linear(self, name: str, x: Tensor) -> Tensor:
        return F.linear(x, self._weights[f"{name}.weight"], self._weights[f"{name}.bias"])

    def _norm(self, name: str, x: Tensor) -> Tensor:
        return F.layer_norm(x, x.shape[2:], self._weights[f"{name}.weight"], self._weights[f"{name}.bias"], EPS)
