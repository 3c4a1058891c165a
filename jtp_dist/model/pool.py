"""HydraPool in its folded form, for a pack of heads. docs/performance.md shows why it is exact.

Heads are float32 [tags, candidates, rows, pooled], as they are served. A batch holds each tag's images in turn,
equally many for each. Products run in the compute type, and all else in float32.
"""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from jtp_dist.kernels.pool_attention import Batch
from jtp_dist.model.base import EPS, JTP3
from jtp_dist.model.weights import FrozenLinear, Weights


class Pool:
    def __init__(self, weights: Weights, dtype: torch.dtype) -> None:
        def linear(name: str) -> FrozenLinear:
            return FrozenLinear(weights.get(f"attn_pool.{name}.weight", dtype))

        self.base, self.device, self.dtype = weights.base, weights.device, dtype
        self.gated = self.base.architecture == JTP3
        self.keys, values = weights.keys_and_values(dtype)
        self._values = values.mT.contiguous()
        if self.gated:
            self._norm = weights.get("attn_pool.ff_norm.weight"), weights.get("attn_pool.ff_norm.bias")
            self._last = linear("ff_in"), linear("ff_out")
        else:
            self._first = linear("ff.proj_in"), linear("ff.proj_out")
            self._ask, self._answer = linear("mid_blocks.0.q_proj"), linear("mid_blocks.0.o_proj")
            self._last = linear("mid_blocks.0.ff.proj_in"), linear("mid_blocks.0.ff.proj_out")

    def served(self, trained: Tensor) -> Tensor:
        """Trained weights [..., rows, pooled] as a head. JTP-3 trains its query through rms."""
        return torch.cat([self.rms(trained[..., :1, :]), trained[..., 1:, :]], -2) if self.gated else trained

    def exported(self, trained: Tensor) -> Tensor:
        """The head that a client will load."""
        return self.served(trained).bfloat16().float()

    def logits(self, heads: Tensor, batch: Batch) -> Tensor:
        """[tags, images, candidates]."""
        x = self._attended(heads[:, :, 0], partial(self._attend, batch=batch))
        return self._read_out(x.unflatten(0, (len(heads), -1)), heads[:, :, 1:])

    def pooled(self, queries: Tensor, batch: Batch) -> Tensor:
        """Queries [tags, candidates, pooled] to what the output weights see: [tags, images, candidates, pooled]."""
        x = self._attended(queries, partial(self._attend, batch=batch))
        return self._feed_forward(x, *self._last).unflatten(0, (len(queries), -1))

    def pooled_single_patch(self, patches: Tensor) -> Tensor:
        """Images of one patch each, [images, width], to [images, pooled]. No query has a say in that."""
        values = torch.einsum("iw,hwd->ihd", patches.to(self.dtype), self._values).flatten(1)
        return self._feed_forward(self._attended(values, lambda _: values), *self._last)

    def logits_through(self, heads: Tensor, attend: Callable[[Tensor], Tensor]) -> Tensor:
        """Heads [count, rows, pooled] on one image, under another attention from [count, pooled] to the same."""
        x = self._feed_forward(self._attended(heads[:, 0], attend), *self._last)
        return self._logit((x[:, None] * heads[:, 1:]).sum(-1))

    def _read_out(self, x: Tensor, outputs: Tensor) -> Tensor:
        """The last feed-forward and the logit, of x [tags, images, candidates, pooled].

        `outputs` is [tags, candidates, rows - 1, pooled]. The layer's second matrix is folded into them, so that it
        meets one or two rows for each head, and not one for each image.
        """
        up, down = self._last
        direct = torch.einsum("ticp,tcrp->ticr", x, outputs)
        through = torch.einsum("tich,tcrh->ticr", self._hidden(x, up).float(), down.transposed(outputs).float())
        return self._logit(direct + through)

    def rms(self, x: Tensor) -> Tensor:
        """Over each attention head's numbers."""
        size = self.base.sizes.head_size
        return F.rms_norm(x.unflatten(-1, (-1, size)), (size,), eps=EPS).flatten(-2)

    def _attended(self, queries: Tensor, attend: Callable[[Tensor], Tensor]) -> Tensor:
        """All that comes before the last feed-forward."""
        x = attend(queries).float()
        if self.gated:
            return x
        x = self._feed_forward(x, *self._first)
        return x + self._answer(attend(self.rms(self._ask(x).float())))

    def _feed_forward(self, x: Tensor, up: FrozenLinear, down: FrozenLinear) -> Tensor:
        return x + down(self._hidden(x, up))

    def _hidden(self, x: Tensor, up: FrozenLinear) -> Tensor:
        weight, bias = self._norm if self.gated else (None, None)
        a, b = up(F.layer_norm(x, x.shape[-1:], weight, bias, EPS)).chunk(2, -1)
        return (F.silu(a) if self.gated else F.softplus(a)) * b

    def _logit(self, y: Tensor) -> Tensor:
        return F.silu(y[..., 0]) * y[..., 1] if self.gated else y[..., 0]

    def _attend(self, queries: Tensor, batch: Batch) -> Tensor:
        """[groups, candidates, pooled] to [images, candidates, pooled]."""
        heads, size, _ = self.keys.shape
        q = (queries * size**-0.5).to(self.dtype).unflatten(2, (heads, size))
        mixed = batch.attend(torch.einsum("gchd,hdw->gchw", q, self.keys))
        return torch.einsum("ichw,hwd->ichd", mixed, self._values).flatten(2)
