"""Record a training step as a CUDA graph, and replay it without the cost of launching its kernels one by one."""

import logging
from collections.abc import Callable

import torch
from torch import Tensor

from jtp_dist.runtime.compute import is_out_of_memory
from jtp_dist.training.optim import OptimizerState

log = logging.getLogger(__name__)

Step = Callable[[OptimizerState, Tensor, Tensor, Tensor], None]


def replayed(step: Step) -> Step:
    """`step`, recorded once for each set of shapes. If a recording fails, it warns and calls `step` from then on."""
    graphs: dict[tuple[torch.Size, ...], _Graph] = {}
    memory = torch.cuda.graph_pool_handle()
    failed = False

    def replay(state: OptimizerState, *inputs: Tensor) -> None:
        nonlocal failed
        shapes = tuple(argument.shape for argument in (*state, *inputs))
        if not failed and shapes not in graphs:
            try:
                graphs[shapes] = _Graph(step, (*state, *inputs), memory)
            except (RuntimeError, AssertionError) as error:
                if is_out_of_memory(error):
                    raise
                log.warning("a CUDA graph of the step failed, so its kernels are launched one by one: %s", error)
                failed = True
        if failed:
            step(state, *inputs)
        else:
            graphs[shapes].replay(state, inputs)

    return replay


class _Graph:
    """A step recorded over static tensors. Recording raises unless a replay agrees with a direct call."""

    def __init__(self, step: Callable[..., None], arguments: tuple[Tensor, ...], memory: object) -> None:
        def launch(tensors: list[Tensor]) -> None:
            step(OptimizerState(*tensors[:2]), *tensors[2:])

        direct, self._static = ([t.clone(memory_format=torch.contiguous_format) for t in arguments] for _ in range(2))
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):  # Compiles the kernels, which recording cannot.
            launch(direct)
        torch.cuda.current_stream().wait_stream(side)
        self._graph = torch.cuda.CUDAGraph()
        # Thread-local, since the thread that streams features goes on copying meanwhile.
        with torch.cuda.graph(self._graph, pool=memory, capture_error_mode="thread_local"):  # type: ignore[arg-type]
            launch(self._static)
        self._graph.replay()
        torch.testing.assert_close(self._static[:2], direct[:2], rtol=1e-3, atol=1e-5, equal_nan=True)

    def replay(self, state: OptimizerState, inputs: tuple[Tensor, ...]) -> None:
        for static, given in zip(self._static, (*state, *inputs), strict=True):
            static.copy_(given)
        self._graph.replay()
        for given, static in zip(state, self._static[:2], strict=True):
            given.copy_(static)
