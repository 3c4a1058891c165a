"""A node with CUDA GPUs, played on the CPU, which is strict where a real one is.

A tensor is "on a GPU" if its storage carries that GPU's number. The arithmetic is the CPU's, and so this says nothing
of speed, of CUDA's own kernels, or of races between streams. Triton is replaced by a stand-in with its contract.
"""

import itertools
import threading
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from jtp_dist.kernels.ragged import TorchRagged

aten = torch.ops.aten
NATIVE_KERNELS = getattr(torch.backends, "python_native", None)  # torch 2.9 has no Triton kernels of its own.
HOST = -1
EITHER = -2  # Made inside one of torch's operators, which on a real GPU would have made it there.
_FACTORIES = ["arange", "as_tensor", "asarray", "empty", "eye", "full", "linspace", "ones", "tensor", "zeros"]
_FACTORIES += ["rand", "randint", "randn", "randperm", "empty_like", "full_like", "ones_like", "zeros_like"]
_FROM_VALUES = ("as_tensor", "asarray", "tensor")
_INDEXING = (aten.index.Tensor, aten.index_put_.default, aten.index_put.default, aten._index_put_impl_.default)
_PRODUCTS = (aten.mm.default, aten.bmm.default, aten.addmm.default, aten.baddbmm.default)
_WAITING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_UNWRITTEN = 0xFF  # NaN in every floating type.


def place_of(tensor):
    return HOST if tensor.is_mkldnn else getattr(tensor.untyped_storage(), "place", HOST)


def _put(tensor, place):
    if not tensor.is_mkldnn:
        tensor.untyped_storage().place = place


def _tensors(values):
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


class _ThreadState(threading.local):
    device = 0  # As in CUDA, whichever GPU the thread that started this one was on.
    stream = None  # None is the default stream.
    making = None  # Where the results of the call in progress belong.
    graph = None  # The graph that is being recorded.


class FakeNode:
    """`with node.installed():` gives torch these GPUs. `faults` lists what was raised, even if it was then caught."""

    def __init__(self, gpus=2, capability=(9, 0), memory=80 << 30):
        self.gpus = gpus
        self.capability = capability
        self.memory = memory
        self.free = memory
        self.error = None  # Once set, every call raises it, as after an ECC error.
        self.faults = []
        self.used = set()  # The GPUs on which the process would have a context.
        self.waits = 0
        self.recordings = 0
        self.replays = 0
        self.streams = 0
        self.thread = _ThreadState()
        self._downloads = []  # For each copy to the host that nothing has waited for yet, a function that ends it.
        self._lock = threading.Lock()

    def fault(self, message):
        self.faults.append(message)
        raise RuntimeError(message)

    def use(self, place=None):
        if self.error:
            raise torch.AcceleratorError(self.error)
        self.used.add(self.thread.device if place is None else place)

    def wait(self, why, downloads=None):
        if self.thread.graph:
            self.thread.graph.invalid = True
            self.fault(f"operation not permitted when stream is capturing: {why}")
        self.waits += 1
        with self._lock:
            for finish in list(self._downloads) if downloads is None else downloads:
                if finish in self._downloads:
                    self._downloads.remove(finish)
                    finish()

    def place(self, device):
        device = torch.device(device)
        return HOST if device.type == "cpu" else self.thread.device if device.index is None else device.index

    @contextmanager
    def _setting(self, name, value):
        before = getattr(self.thread, name)
        setattr(self.thread, name, value)
        try:
            yield
        finally:
            setattr(self.thread, name, before)

    # Every operator, in the forward and the backward pass.

    def run(self, operator, args, kwargs):
        given = list(_tensors((*args, *kwargs.values())))
        places = {place_of(tensor) for tensor in given}
        place = max(places, default=EITHER)
        if place >= 0 and not operator.is_view:
            self.use(place)
            if self.thread.making is None:
                self._check(operator, args, given, place)
        if graph := self.thread.graph:
            graph.before(operator, args, kwargs)
        result = _on_the_cpu(operator)(*args, **kwargs)
        if operator.is_view:
            return result
        place = place if self.thread.making is None else self.thread.making
        results = list(_tensors([result]))
        for tensor in results:
            if place_of(tensor) == EITHER or not any(tensor is other for other in given):
                _put(tensor, place)
        if graph:
            graph.after(operator, args, kwargs, results)
        return result

    def _check(self, operator, args, given, place):
        if operator in _INDEXING:
            indices = list(_tensors(args[1]))
            if any(place_of(index) == HOST or index.dtype == torch.bool for index in indices):
                self.wait("an index from the host, or a mask")
            given = [tensor for tensor in given if not any(tensor is index for index in indices)]
        elif operator is aten._linalg_check_errors.default or _WAITING_TAGS.intersection(operator.tags):
            self.wait(str(operator))
        elsewhere = [tensor for tensor in given if place_of(tensor) not in (place, EITHER)]
        if operator is aten.copy_.default:
            if elsewhere:
                self.wait("a copy between devices")
        elif any(tensor.dim() or place_of(tensor) != HOST for tensor in elsewhere):
            self.fault(f"Expected all tensors to be on the same device, in {operator}")
        if operator.namespace == "mkldnn":
            self.fault(f"{operator} has no CUDA kernel")
        if operator is aten.bmm.default and args[0].shape[2] == 1 and NATIVE_KERNELS and NATIVE_KERNELS.triton.enabled:
            self.fault("Failed to find C compiler, which torch's Triton kernel for this product needs")
        if operator in _PRODUCTS and args[0].dtype == torch.float32 and torch.backends.cuda.matmul.allow_tf32:
            self.fault("a float32 product ran in TF32")
        if "scaled_dot_product" in operator.name() and torch.backends.cuda.cudnn_sdp_enabled():
            self.fault("cuDNN built a plan for one more shape")
        if operator is aten._flash_attention_forward.default and self.capability < (8, 0):
            self.fault("FlashAttention only supports Ampere GPUs or newer")

    # What names a device, or reads a tensor's memory without an operator.

    def _make(self, name, factory, *args, device=None, pin_memory=False, **kwargs):
        like = args[0] if args and isinstance(args[0], Tensor) and name != "tensor" else None
        if device is not None and torch.device(device).type == "meta":
            return factory(*args, device=device, **kwargs)
        place = self.place(device) if device is not None else HOST if like is None else place_of(like)
        if like is not None and name in _FROM_VALUES:
            return self._move(factory(*args, **kwargs), place, None, False)
        if place >= 0 or pin_memory:
            self.use(None if pin_memory else place)
        if place >= 0 and kwargs.get("generator") is not None:
            self.fault("Expected a 'cuda' device type for generator but found 'cpu'")
        if name in (*_FROM_VALUES, "new_tensor"):
            with self._setting("making", HOST):
                made = factory(*args, **kwargs)
            return self._move(made, place, None, False)
        with self._setting("making", place):
            made = factory(*args, **kwargs)
        if place >= 0 and name.startswith("empty"):
            made.untyped_storage().fill_(_UNWRITTEN)
        return made

    def _to(self, tensor, *args, non_blocking=False, copy=False, memory_format=torch.preserve_format, **kwargs):
        if args and isinstance(args[0], Tensor):
            args = (args[0].device, args[0].dtype)
        device, dtype, _, _ = torch._C._nn._parse_to(*args, **kwargs)
        if device is None or self.place(device) == place_of(tensor):
            return torch._C.TensorBase.to(tensor, dtype=dtype, copy=copy, memory_format=memory_format)
        return self._move(tensor, self.place(device), dtype, non_blocking)

    def _move(self, tensor, place, dtype, non_blocking):
        if place == place_of(tensor):
            return tensor
        if not non_blocking or self.thread.graph:
            self.wait("a copy between devices")
        self.use(max(place, place_of(tensor)))
        with self._setting("making", place):
            moved = torch._C.TensorBase.to(tensor, dtype=dtype, copy=True)
        if non_blocking and place == HOST:  # The bytes arrive only when something waits for them.
            self.use()
            storage = moved.untyped_storage()
            arrived = storage.clone()
            storage.fill_(_UNWRITTEN)
            with self._lock:
                self._downloads.append(partial(storage.copy_, arrived))
        return moved

    def _pin(self, tensor):
        self.use()
        return tensor.clone()

    def _numpy(self, tensor, force=False):
        if place_of(tensor) >= 0 and not force:
            self.fault("can't convert a CUDA tensor to numpy. Use Tensor.cpu() first")
        return torch._C.TensorBase.numpy(tensor.cpu(), force=force)

    def _tolist(self, tensor):
        return torch._C.TensorBase.tolist(tensor.cpu())

    # torch.cuda.

    def _set_device(self, device):
        self.use(self.place(device))
        self.thread.device = self.place(device)

    def _synchronize(self, device=None):
        self.use(None if device is None else self.place(device))
        self.wait("synchronize")

    def _record_event(self):
        queued = list(self._downloads)

        def synchronize():
            self.use()
            self.wait("an event", queued)

        return SimpleNamespace(synchronize=synchronize)

    def _stream(self, device=None, default=False):
        self.streams += not default
        return SimpleNamespace(
            wait_stream=lambda other: None, record_event=self._record_event, synchronize=self._synchronize
        )

    def _cuda_functions(self):
        return {
            "CUDAGraph": partial(_Graph, self),
            "Stream": self._stream,
            "current_device": lambda: self.thread.device,
            "current_stream": lambda device=None: self.thread.stream or self._stream(default=True),
            "device": lambda device: self._setting("device", self.place(device)),
            "device_count": lambda: self.gpus,
            "empty_cache": lambda: None,
            "get_device_capability": lambda device=None: self.capability,
            "get_device_name": lambda device=None: "Fake GPU",
            "get_device_properties": lambda device: SimpleNamespace(total_memory=self.memory),
            "graph_pool_handle": lambda: (0, 1),
            "is_available": lambda: True,
            "max_memory_allocated": lambda device=None: 0,
            "mem_get_info": lambda device: (self.free, self.memory),
            "memory_reserved": lambda device: 0,
            "set_device": self._set_device,
            "stream": partial(_StreamContext, self),
            "synchronize": self._synchronize,
        }

    def _tensor_attributes(self):
        def device(tensor):
            place = place_of(tensor)
            return torch.device("cuda", place) if place >= 0 else torch._C.TensorBase.device.__get__(tensor)

        return {
            "cpu": lambda tensor: self._to(tensor, "cpu"),
            "device": property(device),
            "is_cpu": property(lambda tensor: place_of(tensor) < 0),
            "is_cuda": property(lambda tensor: place_of(tensor) >= 0),
            "new_tensor": lambda *args, **kwargs: self._make(
                "new_tensor", torch._C.TensorBase.new_tensor, *args, **kwargs
            ),
            "numpy": lambda tensor, **kwargs: self._numpy(tensor, **kwargs),
            "pin_memory": lambda tensor: self._pin(tensor),
            "to": lambda *args, **kwargs: self._to(*args, **kwargs),
            "tolist": lambda tensor: self._tolist(tensor),
        }

    @contextmanager
    def installed(self):
        thread_run = threading.Thread.run

        def run_with_the_node(thread):
            with _Operators(self):
                thread_run(thread)

        factories = {name: partial(self._make, name, getattr(torch, name)) for name in _FACTORIES}
        with ExitStack() as patches:
            patches.enter_context(mock.patch.multiple(torch, **factories))
            patches.enter_context(mock.patch.multiple(torch.cuda, **self._cuda_functions()))
            patches.enter_context(mock.patch.multiple(Tensor, **self._tensor_attributes()))
            patches.enter_context(mock.patch.object(torch._C, "_host_emptyCache", create=True))
            patches.enter_context(mock.patch.object(threading.Thread, "run", run_with_the_node))
            patches.enter_context(_Operators(self))
            yield self


class _Operators(TorchDispatchMode):
    def __init__(self, node):
        super().__init__()
        self._node = node

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # Skipping would import torch._dynamo, which takes seconds.

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return self._node.run(operator, args, kwargs or {})


class _StreamContext:
    """A class, since torch.cuda.graph enters it, and does not exit it if the recording fails."""

    def __init__(self, node, stream):
        self._thread = node.thread
        self._stream = stream

    def __enter__(self):
        self._before = self._thread.stream
        self._thread.stream = self._stream

    def __exit__(self, *_):
        self._thread.stream = self._before


class _Graph:
    """Replays the recorded operators on the recorded memory. As in CUDA, the recording itself changes nothing."""

    def __init__(self, node):
        self._node = node
        self._operations = []
        self._overwritten = []
        self.invalid = False

    def capture_begin(self, *_, **__):
        if self._node.thread.stream is None:
            self._node.fault("CUDA graphs must be captured on a non-default stream")
        self._node.recordings += 1
        self._node.thread.graph = self

    def before(self, operator, args, kwargs):
        if operator._schema.is_mutable and torch.Tag.inplace_view not in operator.tags:
            written = _tensors([kwargs.get("out", args[:1])])
            self._overwritten += [(tensor.detach(), tensor.clone()) for tensor in written]

    def after(self, operator, args, kwargs, results):
        if torch.Tag.inplace_view not in operator.tags:
            # Aliases keep the present shapes, which a later operator may change in place.
            args = [value.detach() if isinstance(value, Tensor) else value for value in args]
            self._operations.append((_on_the_cpu(operator), args, kwargs, [tensor.detach() for tensor in results]))

    def capture_end(self):
        self._node.thread.graph = None
        with _disable_current_modes(), torch.no_grad():
            for tensor, before in reversed(self._overwritten):
                tensor.copy_(before)
        if self.invalid:
            raise torch.AcceleratorError("CUDA error: operation failed due to a previous error during capture")

    def replay(self):
        self._node.use()
        self._node.replays += 1
        with _disable_current_modes(), torch.no_grad():
            for operator, args, kwargs, recorded in self._operations:
                for old, new in zip(recorded, _tensors([operator(*args, **kwargs)]), strict=True):
                    if old.data_ptr() != new.data_ptr():
                        old.copy_(new)


def _on_the_cpu(operator):
    return _flash_attention if operator is aten._flash_attention_forward.default else operator


def _flash_attention(q, k, v, q_bounds, k_bounds, longest_q, longest_k, dropout_p, is_causal, return_debug_mask):
    assert q.dtype in (torch.bfloat16, torch.float16) and q.stride(2) == 1 and q.shape[2] % 8 == 0
    assert q_bounds.dtype == torch.int32 and q_bounds is k_bounds and not (dropout_p or is_causal)
    spans = list(itertools.pairwise(torch._C.TensorBase.tolist(q_bounds)))
    assert longest_q == longest_k >= max(end - start for start, end in spans)
    images = ([part[start:end].transpose(0, 1)[None].float() for part in (q, k, v)] for start, end in spans)
    output = torch.cat([F.scaled_dot_product_attention(*image)[0].transpose(0, 1) for image in images])
    return output.to(q.dtype), *(q.new_empty(0) for _ in range(4))


class TritonRagged(TorchRagged):
    """Gives float32 as the kernels do, and so differs from TorchRagged as they do."""

    def scores(self, w):
        return super().scores(w.float())

    def pool(self, p):
        return super().pool(p.float())
