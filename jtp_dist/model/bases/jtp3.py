"""JTP-3: one round of attention, one feed-forward layer, and a gated logit."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from jtp_dist.model.architecture import EPS, Architecture, FeedForward, Layers, OutputTensor, Shapes, Sizes

if TYPE_CHECKING:
    from torch import Tensor

# A head's constant is noisy. At SiLU's minimum the gate does not pass that noise on, but has no gradient.
_FLAT_GATE = -1.2785
_OPEN_GATE = 4.0


class Jtp3(Architecture):
    name = "naflexvit_so400m_patch16_siglip+rr_hydra"
    output_rows = 2
    output_gate = "silu"
    built_in_outputs = OutputTensor("attn_pool.out_proj.weight", "tags pooled rows")
    extension_outputs = {
        1: OutputTensor("out_proj.weight", "tags pooled rows"),
        2: OutputTensor("head.proj.weight", "tags rows pooled"),
    }
    last_feed_forward = FeedForward(up="ff_in", down="ff_out", norm="ff_norm", activation="silu")
    zero_query_gain = EPS**-0.5
    preprocessing = {}

    def layer_shapes(self, sizes: Sizes) -> Shapes:
        shapes = self.last_feed_forward.shapes(sizes)
        # The norm comes first, since the demo base draws its weights in this order.
        return dict(sorted(shapes.items(), key=lambda item: len(item[1])))

    def before_last_layer(self, layers: Layers, x: "Tensor", attend: Callable[["Tensor"], "Tensor"]) -> "Tensor":
        return x

    def logit(self, projections: "Tensor") -> "Tensor":
        import torch.nn.functional as F

        return F.silu(projections[..., 0]) * projections[..., 1]

    def linear_outputs(self, weights: "Tensor", constant: "Tensor", for_steps: bool) -> "Tensor":
        import torch

        gate = _OPEN_GATE if for_steps else _FLAT_GATE
        return torch.stack([gate * constant, weights * (1 + math.exp(-gate)) / gate])

    def random_head(self, layers: Layers, shape: tuple[int, int], generator: np.random.Generator) -> "Tensor":
        import torch

        rows, pooled = shape
        head = torch.from_numpy(generator.standard_normal((rows, pooled), np.float32))
        head[1:] = torch.from_numpy(generator.uniform(-1, 1, (rows - 1, pooled))) / pooled**0.5
        return head

    def served(self, layers: Layers, trained: "Tensor") -> "Tensor":
        """The query is trained through an RMS norm, and stored normalised."""
        import torch

        return torch.cat([layers.rms(trained[..., :1, :]), trained[..., 1:, :]], -2)


ARCHITECTURE = Jtp3()
