"""Record a training step as a CUDA graph, and replay it without the cost of launching its kernels one by one."""

import logging
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from jtp_dist.runtime import gpu
from jtp_dist.runtime.compute import is_out_of_memory
from jtp_dist.training.steps.optim import OptimizerState

log = logging.getLogger(__name__)

Step = Callable[[OptimizerState, Tensor, Tensor, Tensor], None]


def replayed(step: Step) -> Step:
    """`step`, recorded once for each set of shapes. If a recording fails, it warns and calls `step` from then on.

    A graph holds the addresses of all else that `step` reads, so it serves for as long as those tensors stay in place.
    """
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
                gpu.require_working(state.weights.device)
                log.warning("a CUDA graph of the step failed, so its kernels are launched one by one: %s", error)
                failed = True
        if failed:
            step(state, *inputs)
        else:
            graphs[shapes].replay(state, inputs)

    return replay


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One stream for all recordings, since cuBLAS and torch's allocator keep memory for each stream that is used."""
    return torch.cuda.Stream(device)


class _Graph:
    """A step recorded over static tensors. Recording raises unless a replay agrees with a direct call."""

    def __init__(self, step: Callable[..., None], arguments: tuple[Tensor, ...], memory: Any) -> None:
        def launch(tensors: list[Tensor]) -> None:
            step(OptimizerState(*tensors[:2]), *tensors[2:])

        direct, self._static = ([t.clone(memory_format=torch.contiguous_format) for t in arguments] for _ in range(2))
        self._graph = torch.cuda.CUDAGraph()
        side = _side_stream(arguments[0].device)
        side.wait_stream(torch.cuda.current_stream())
        try:
            # After a failed recording, torch leaves `side` current. This outer block puts the main stream back.
            with torch.cuda.stream(side):
                launch(direct)  # Compiles the kernels, which recording cannot.
                # Thread-local, since the thread that streams features goes on copying meanwhile.
                with torch.cuda.graph(self._graph, memory, side, capture_error_mode="thread_local"):
                    launch(self._static)
        finally:
            torch.cuda.current_stream().wait_stream(side)
        self._graph.replay()
        torch.testing.assert_close(self._static[:2], direct[:2], rtol=1e-3, atol=1e-5, equal_nan=True)

    def replay(self, state: OptimizerState, inputs: tuple[Tensor, ...]) -> None:
        for static, given in zip(self._static, (*state, *inputs), strict=True):
            static.copy_(given)
        self._graph.replay()
        for given, static in zip(state, self._static[:2], strict=True):
            given.copy_(static)
