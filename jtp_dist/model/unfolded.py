"""HydraPool as the clients run it: keys and values for every patch, then any number of heads over them."""

import torch
import torch.nn.functional as F
from torch import Tensor

from jtp_dist.model.pool import Pool
from jtp_dist.model.weights import FrozenLinear

_HEADS_AT_ONCE = 1024


class UnfoldedPool:
    """The cheaper form when one image meets many heads. It uses no cached key scale and no ragged operation."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        halves = pool.weights.keys_and_values(pool.dtype)
        self._keys, self._values = (FrozenLinear(half.flatten(0, 1)) for half in halves)

    @torch.no_grad()
    def logits(self, heads: Tensor, features: Tensor) -> Tensor:
        """Heads [count, rows, pooled] on one image's features [patches, width]: float32 [count]."""
        pool = self._pool

        def by_attention_head(x: Tensor) -> Tensor:
            return x.to(pool.dtype).unflatten(1, (pool.base.sizes.attention_heads, -1)).transpose(0, 1)[None]

        keys = by_attention_head(pool.rms(self._keys(features).float()))
        values = by_attention_head(self._values(features))

        def attend(queries: Tensor) -> Tensor:
            attended = F.scaled_dot_product_attention(by_attention_head(queries), keys, values)
            return attended[0].transpose(0, 1).flatten(1).float()

        logits = []
        for some in heads.split(_HEADS_AT_ONCE):
            pooled = pool.pooled_with(some[:, 0].float(), attend)
            logits.append(pool.architecture.logit((pooled[:, None] * some[:, 1:]).sum(-1)))
        return torch.cat(logits)
