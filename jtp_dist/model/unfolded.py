"""HydraPool as the clients run it: keys and values for every patch, then any number of heads over them."""

from collections.abc import Callable, Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from jtp_dist.model.pool import Pool
from jtp_dist.model.weights import FrozenLinear
from jtp_dist.runtime import stop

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
        attend = self._attention_over(features)
        logits = []
        for some in heads.split(_HEADS_AT_ONCE):
            pooled = self._pool.pooled_with(some[:, 0].float(), attend)
            logits.append(self._pool.architecture.logit((pooled[:, None] * some[:, 1:]).sum(-1)))
        return torch.cat(logits)

    @torch.no_grad()
    def logits_of_each(self, heads: Tensor, images: Iterable[Tensor]) -> Tensor:
        """The same for many images, which pays for folding the output weights once: [images, count]."""
        pool = self._pool
        groups = [(some[:, 0], some[None, :, 1:]) for some in heads.float().split(_HEADS_AT_ONCE)]
        folds = [pool.fold(outputs) for _, outputs in groups]
        logits = []
        for features in images:
            stop.check()
            attend = self._attention_over(features)
            for (queries, outputs), folded in zip(groups, folds, strict=True):
                x = pool.architecture.before_last_layer(pool, attend(queries), attend)
                logits.append(pool.read_out(x[None, None], outputs, folded).flatten())
        return torch.cat(logits).view(-1, len(heads))

    def _attention_over(self, features: Tensor) -> Callable[[Tensor], Tensor]:
        pool = self._pool

        def by_attention_head(x: Tensor) -> Tensor:
            return x.to(pool.dtype).unflatten(1, (pool.base.sizes.attention_heads, -1)).transpose(0, 1)[None]

        keys = by_attention_head(pool.rms(self._keys(features).float()))
        values = by_attention_head(self._values(features))

        def attend(queries: Tensor) -> Tensor:
            attended = F.scaled_dot_product_attention(by_attention_head(queries), keys, values)
            return attended[0].transpose(0, 1).flatten(1).float()

        return attend
