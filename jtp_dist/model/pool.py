"""HydraPool in its folded form, for a pack of heads. docs/performance.md shows why it is exact.

Heads are float32 [tags, candidates, rows, pooled], as they are served. A batch holds each tag's images in turn,
equally many for each. Products run in the compute type, and all else in float32.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from jtp_dist.kernels.attention import Batch
from jtp_dist.model.base import EPS, JTP3
from jtp_dist.model.weights import Frozen, Weights


class Pool:
    def __init__(self, weights: Weights, dtype: torch.dtype) -> None:
        def linear(name: str) -> Frozen:
            return Frozen(weights.get(f"attn_pool.{name}.weight", dtype))

        self.base, self.device, self.dtype = weights.base, weights.device, dtype
        self.gated = self.base.architecture == JTP3
        self.keys, values = weights.keys_and_values(dtype)
        self._values = values.mT.contiguous()
        if self.gated:
            self._norm = weights.get("attn_pool.ff_norm.weight"), weights.get("attn_pool.ff_norm.bias")
            self._first = linear("ff_in"), linear("ff_out")
        else:
            self._first = linear("ff.proj_in"), linear("ff.proj_out")
            self._ask, self._answer = linear("mid_blocks.0.q_proj"), linear("mid_blocks.0.o_proj")
            self._second = linear("mid_blocks.0.ff.proj_in"), linear("mid_blocks.0.ff.proj_out")

    def served(self, trained: Tensor) -> Tensor:
        """Trained weights [..., rows, pooled] as a head. JTP-3 trains its query through rms."""
        return torch.cat([self.rms(trained[..., :1, :]), trained[..., 1:, :]], -2) if self.gated else trained

    def exported(self, trained: Tensor) -> Tensor:
        """The head that a client will load."""
        return self.served(trained).bfloat16().float()

    def logits(self, heads: Tensor, batch: Batch) -> Tensor:
        """[tags, images, candidates]."""
        return self.read_out(self.pooled(heads[:, :, 0], batch), heads[:, None, :, 1:])

    def read_out(self, x: Tensor, outputs: Tensor) -> Tensor:
        """Pooled vectors [..., pooled] and output weights [..., rows - 1, pooled] to logits [...]."""
        y = (x[..., None, :] * outputs).sum(-1)
        return F.silu(y[..., 0]) * y[..., 1] if self.gated else y[..., 0]

    def pooled(self, queries: Tensor, batch: Batch) -> Tensor:
        """Queries [tags, candidates, pooled] to what the output weights see: [tags, images, candidates, pooled]."""
        x = self.feed_forward(self._attend(queries, batch))
        if not self.gated:
            x = self.second_feed_forward(x, self._attend(self.second_queries(x), batch))
        return x.unflatten(0, (len(queries), -1))

    def feed_forward(self, x: Tensor) -> Tensor:
        return self._gated_layer(x.float(), *self._first)

    def second_queries(self, x: Tensor) -> Tensor:
        return self.rms(self._ask(x).float())

    def second_feed_forward(self, x: Tensor, attended: Tensor) -> Tensor:
        return self._gated_layer(x + self._answer(attended), *self._second)

    def rms(self, x: Tensor) -> Tensor:
        """Over each attention head's numbers."""
        size = self.base.sizes.head_size
        return F.rms_norm(x.unflatten(-1, (-1, size)), (size,), eps=EPS).flatten(-2)

    def _gated_layer(self, x: Tensor, up: Frozen, down: Frozen) -> Tensor:
        weight, bias = self._norm if self.gated else (None, None)
        a, b = up(F.layer_norm(x, x.shape[-1:], weight, bias, EPS)).chunk(2, -1)
        return x + down((F.silu(a) if self.gated else F.softplus(a)) * b)

    def _attend(self, queries: Tensor, batch: Batch) -> Tensor:
        """[groups, candidates, pooled] to [images, candidates, pooled]."""
        heads, size, _ = self.keys.shape
        q = (queries * size**-0.5).to(self.dtype).unflatten(2, (heads, size))
        mixed = batch.attend(torch.einsum("gchd,hdw->gchw", q, self.keys))
        return torch.einsum("ichw,hwd->ichd", mixed, self._values).flatten(2)
