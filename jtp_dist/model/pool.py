"""HydraPool for many heads at once, with the keys and values folded away. docs/performance.md shows why that is exact.

Heads are float32 [tags, candidates, rows, pooled], as they are served. A batch holds each tag's images in turn,
equally many for each tag. Matrix products run in the compute type, and everything else in float32.
"""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from jtp_dist.kernels.pool_attention import Batch
from jtp_dist.model.architecture import EPS, FeedForward
from jtp_dist.model.weights import FrozenLinear, Weights


class Pool:
    def __init__(self, weights: Weights, dtype: torch.dtype) -> None:
        self.weights = weights
        self.base = weights.base
        self.device = weights.device
        self.dtype = dtype
        self.architecture = self.base.architecture
        self.keys, values = weights.keys_and_values(dtype)
        self._values = values.mT.contiguous()
        self.linears: dict[str, FrozenLinear] = {}
        self._norm_weights: dict[str, Tensor] = {}
        self._by_type = {dtype: self}
        for name, shape in self.architecture.layer_shapes(self.base.sizes).items():
            if len(shape) == 2:
                self.linears[name.removesuffix(".weight")] = FrozenLinear(weights.get(f"attn_pool.{name}", dtype))
            else:
                self._norm_weights[name] = weights.get(f"attn_pool.{name}")

    def in_type(self, dtype: torch.dtype) -> "Pool":
        """The same pool in another compute type, which is made once."""
        if dtype not in self._by_type:
            self._by_type[dtype] = Pool(self.weights, dtype)
            self._by_type[dtype]._by_type = self._by_type
        return self._by_type[dtype]

    def served(self, trained: Tensor) -> Tensor:
        """The head that trainable weights [..., rows, pooled] stand for."""
        return self.architecture.served(self, trained)

    def exported(self, trained: Tensor) -> Tensor:
        """The head that a client will load: `served`, rounded to bf16."""
        return self.served(trained).bfloat16().float()

    def logits(self, heads: Tensor, batch: Batch) -> Tensor:
        """Each tag's heads on its own images: [tags, images, candidates]."""
        attend = partial(self._attend, batch=batch)
        x = self.architecture.before_last_layer(self, attend(heads[:, :, 0]), attend).unflatten(0, (len(heads), -1))
        return self.read_out(x, heads[:, :, 1:], self.fold(heads[:, :, 1:]))

    def fold(self, outputs: Tensor) -> Tensor:
        """Output weights [..., pooled] as weights on the last layer's hidden units: [..., hidden].

        That layer's second matrix then meets one or two rows for each head, and not one for each image.
        """
        return self.linears[self.architecture.last_feed_forward.down].transposed(outputs).float()

    def read_out(self, x: Tensor, outputs: Tensor, folded: Tensor) -> Tensor:
        """The logits, from the last layer's input [tags, images, candidates, pooled] and the output weights' `fold`."""
        hidden = self._hidden(self.architecture.last_feed_forward, x).float()
        direct = torch.einsum("ticp,tcrp->ticr", x, outputs)
        return self.architecture.logit(direct + torch.einsum("tich,tcrh->ticr", hidden, folded))

    def pooled(self, queries: Tensor, batch: Batch) -> Tensor:
        """What the output weights see, for queries [tags, candidates, pooled]: [tags, images, candidates, pooled]."""
        return self.pooled_with(queries, partial(self._attend, batch=batch)).unflatten(0, (len(queries), -1))

    def pooled_with(self, queries: Tensor, attend: Callable[[Tensor], Tensor]) -> Tensor:
        """Pooled vectors under any implementation of attention, which takes queries to float32 [..., pooled]."""
        return self._after_attention(attend(queries), attend)

    def pooled_sharpened(self, u: Tensor, factors: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """`pooled` under the zero query, [images, pooled], and under multiples of each image's own queries.

        u is `on_features` of the queries. As in `attend_sharpened`, the second is [images, m, multiples, pooled].
        """
        x = (batch.mean()[:, 0].to(self.dtype) @ self._values).transpose(0, 1).flatten(1).float()[:, None]
        if factors.numel():
            x = torch.cat([x, self._through_values(batch.attend_sharpened(u, factors).flatten(1, 2))], 1)
        x = self._after_attention(x, partial(self._attend, batch=batch))
        return x[:, 0], x[:, 1:].unflatten(1, factors.shape[1:3])

    def on_features(self, queries: Tensor) -> Tensor:
        """Queries [groups, candidates, pooled] times the key matrix: [groups, candidates, attention heads, width]."""
        attention_heads, size, _ = self.keys.shape
        q = (queries * size**-0.5).to(self.dtype).unflatten(2, (attention_heads, size))
        return torch.einsum("gchd,hdw->gchw", q, self.keys)

    def _through_values(self, mixed: Tensor) -> Tensor:
        return torch.einsum("ichw,hwd->ichd", mixed, self._values).flatten(2).float()

    def _after_attention(self, x: Tensor, attend: Callable[[Tensor], Tensor]) -> Tensor:
        x = self.architecture.before_last_layer(self, x, attend)
        return self.feed_forward(self.architecture.last_feed_forward, x)

    def linear(self, name: str, x: Tensor) -> Tensor:
        return self.linears[name](x)

    def feed_forward(self, layer: FeedForward, x: Tensor) -> Tensor:
        return x + self.linears[layer.down](self._hidden(layer, x))

    def rms(self, x: Tensor) -> Tensor:
        """RMS-normalise each attention head's slice of [..., pooled]."""
        size = self.base.sizes.head_size
        return F.rms_norm(x.unflatten(-1, (-1, size)), (size,), eps=EPS).flatten(-2)

    def _hidden(self, layer: FeedForward, x: Tensor) -> Tensor:
        weight, bias = (self._norm_weights.get(f"{layer.norm}.{kind}") for kind in ("weight", "bias"))
        a, b = self.linears[layer.up](F.layer_norm(x, x.shape[-1:], weight, bias, EPS)).chunk(2, -1)
        return getattr(F, layer.activation)(a) * b

    def _attend(self, queries: Tensor, batch: Batch) -> Tensor:
        """Queries [groups, candidates, pooled] to the attention's output, float32 [images, candidates, pooled]."""
        return self._through_values(batch.attend(self.on_features(queries)))
