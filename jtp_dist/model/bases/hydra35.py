"""Hydra 3.5: two rounds of attention over the same keys, each with a feed-forward layer, and a linear logit."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from jtp_dist.model.architecture import Architecture, FeedForward, Layers, OutputTensor, Shapes, Sizes

if TYPE_CHECKING:
    from torch import Tensor

_FIRST = FeedForward(up="ff.proj_in", down="ff.proj_out", activation="softplus")
_SECOND = FeedForward(up="mid_blocks.0.ff.proj_in", down="mid_blocks.0.ff.proj_out", activation="softplus")
_Q_PROJ = "mid_blocks.0.q_proj"
_O_PROJ = "mid_blocks.0.o_proj"


class Hydra35(Architecture):
    name = "naflexvit_so400m_patch16_siglip+rr_hydra2"
    output_rows = 1
    built_in_outputs = OutputTensor("head.weight", "tags pooled")
    extension_outputs = {2: built_in_outputs}
    last_feed_forward = _SECOND
    preprocessing = {"classifier.background": "white", "classifier.resize": "mks2013-linear"}

    def layer_shapes(self, sizes: Sizes) -> Shapes:
        projections: Shapes = {f"{name}.weight": (sizes.pooled, sizes.pooled) for name in (_Q_PROJ, _O_PROJ)}
        return projections | _FIRST.shapes(sizes) | _SECOND.shapes(sizes)

    def before_last_layer(self, layers: Layers, x: "Tensor", attend: Callable[["Tensor"], "Tensor"]) -> "Tensor":
        x = layers.feed_forward(_FIRST, x)
        second_queries = layers.rms(layers.linear(_Q_PROJ, x).float())
        return x + layers.linear(_O_PROJ, attend(second_queries))

    def logit(self, projections: "Tensor") -> "Tensor":
        return projections[..., 0]

    def linear_outputs(self, weights: "Tensor", constant: "Tensor", for_steps: bool) -> "Tensor":
        return weights[None]

    def random_head(self, layers: Layers, shape: tuple[int, int], generator: np.random.Generator) -> "Tensor":
        import torch

        query, outputs = torch.from_numpy(generator.standard_normal(shape, np.float32))
        return torch.stack([layers.rms(query), outputs / outputs.norm()])


ARCHITECTURE = Hydra35()
