"""The frozen weights that training uses in one compute type, each loaded when it is first needed."""

from functools import cached_property

import torch
from torch import Tensor

from jtp_dist.kernels.backends import choose_backend
from jtp_dist.model.base import Base
from jtp_dist.model.pool import Pool
from jtp_dist.model.unfolded import UnfoldedPool
from jtp_dist.model.weights import Weights
from jtp_dist.training.loader import FeatureLayout


class FrozenWeights:
    def __init__(self, base: Base, device: torch.device, dtype: torch.dtype, max_seqlen: int, backend: str) -> None:
        self._weights = Weights(base, device)
        chosen = choose_backend(backend, device, dtype, base.sizes.width, base.sizes.attention_heads)
        self.layout = FeatureLayout(sizes=base.sizes, max_seqlen=max_seqlen, device=device, dtype=dtype, backend=chosen)

    @cached_property
    def pool(self) -> Pool:
        return Pool(self._weights, self.layout.dtype)

    @cached_property
    def float32_pool(self) -> Pool:
        """In float32, for the scores that are published."""
        return self.pool if self.layout.dtype == torch.float32 else Pool(self._weights, torch.float32)

    @cached_property
    def unfolded(self) -> UnfoldedPool:
        return UnfoldedPool(self.pool)

    @cached_property
    def built_in_heads(self) -> Tensor:
        return self._weights.built_in_heads
