"""One optimizer step for a pack of heads."""

import logging
from collections.abc import Callable, Iterable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from jtp_dist.model.pool import Pool
from jtp_dist.runtime.compute import is_out_of_memory
from jtp_dist.training import optim
from jtp_dist.training.loader import FeatureLoader
from jtp_dist.training.optim import LOSS_SCALE, LOSS_SUM, OptimizerState, Y

log = logging.getLogger(__name__)

# A step's spans [2, accumulate × tags × batch], targets [accumulate, tags, batch] and coefficients [heads, 9].
Inputs = tuple[Tensor, Tensor, Tensor]


class Stepper:
    """Nothing in a step waits for the device, and its shapes depend on the pack alone. So a GPU replays it."""

    def __init__(self, pool: Pool, features: FeatureLoader) -> None:
        self._pool, self._features = pool, features
        self._replaying = pool.device.type == "cuda"
        self._graphs: dict[tuple[torch.Size, ...], _Graph] = {}
        self._graph_memory = torch.cuda.graph_pool_handle() if self._replaying else None

    def step(self, state: OptimizerState, spans: Tensor, targets: Tensor, table: Tensor) -> None:
        """The heads of `state` are each tag's candidates in turn."""
        accumulate, tags, _ = targets.shape
        trained = state.weights[:, Y].detach().requires_grad_()
        gradients: list[Tensor] = []
        for some, wanted in zip(spans.chunk(accumulate, 1), targets, strict=True):
            logits = self._pool.logits(self._pool.served(trained).unflatten(0, (tags, -1)), self._features.batch(some))
            by_image = F.binary_cross_entropy_with_logits(logits, wanted[..., None].expand_as(logits), reduction="none")
            loss = by_image.mean(1).flatten() / accumulate
            # Heads never interact, so the gradient of the sum is each head's own.
            gradients += torch.autograd.grad(loss, trained, state.counters[:, LOSS_SCALE])
            state.counters[:, LOSS_SUM] += loss.detach()
        optim.update(state, sum(gradients[1:], gradients[0]), table, scaled=self._pool.dtype == torch.float16)

    def run(self, state: OptimizerState, steps: Iterable[Inputs]) -> Iterator[None]:
        """Step `state` in place, and yield after each step."""
        for inputs in steps:
            graph = self._graph((*state, *inputs)) if self._replaying else None
            if graph:
                graph.replay(state, inputs)
            else:
                self.step(state, *inputs)
            yield

    def _graph(self, arguments: tuple[Tensor, ...]) -> "_Graph | None":
        shapes = tuple(argument.shape for argument in arguments)
        if shapes not in self._graphs:
            try:
                self._graphs[shapes] = _Graph(self.step, arguments, self._graph_memory)
            except (RuntimeError, AssertionError) as error:
                if is_out_of_memory(error):
                    raise
                log.warning("a CUDA graph of the step failed, so its kernels are launched one by one: %s", error)
                self._replaying = False
        return self._graphs.get(shapes)


class _Graph:
    """A step recorded over tensors of its own. It is used once it has agreed with the step launched directly."""

    def __init__(self, step: Callable[..., None], arguments: tuple[Tensor, ...], memory: object) -> None:
        def launch(tensors: list[Tensor]) -> None:
            step(OptimizerState(*tensors[:2]), *tensors[2:])

        direct, self._own = ([t.clone(memory_format=torch.contiguous_format) for t in arguments] for _ in range(2))
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):  # Compiles the kernels, which recording cannot.
            launch(direct)
        torch.cuda.current_stream().wait_stream(side)
        self._graph = torch.cuda.CUDAGraph()
        # Thread-local, since the thread that streams features goes on copying meanwhile.
        with torch.cuda.graph(self._graph, pool=memory, capture_error_mode="thread_local"):  # type: ignore[arg-type]
            launch(self._own)
        self._graph.replay()
        torch.testing.assert_close(self._own[:2], direct[:2], rtol=1e-3, atol=1e-5, equal_nan=True)

    def replay(self, state: OptimizerState, inputs: Inputs) -> None:
        for own, given in zip(self._own, (*state, *inputs), strict=True):
            own.copy_(given)
        self._graph.replay()
        for given, own in zip(state, self._own[:2], strict=True):
            given.copy_(own)
