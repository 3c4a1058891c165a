"""Write an ONNX graph as one writes arithmetic: `g.Softmax(q @ keys * scale, axis=-1)`."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper


def _operator(name: str, swapped: bool = False) -> Callable[["Value", Any], "Value"]:
    return lambda own, other: own.graph.node(name, *((other, own) if swapped else (own, other)))


@dataclass(frozen=True)
class Value:
    graph: "Graph"
    name: str

    __add__ = _operator("Add")
    __sub__ = _operator("Sub")
    __rsub__ = _operator("Sub", swapped=True)
    __mul__ = _operator("Mul")
    __truediv__ = _operator("Div")
    __rtruediv__ = _operator("Div", swapped=True)
    __matmul__ = _operator("MatMul")

    def float(self) -> "Value":
        return self.graph.Cast(self, to=TensorProto.FLOAT)

    def long(self) -> "Value":
        return self.graph.Cast(self, to=TensorProto.INT64)

    def permute(self, *axes: int) -> "Value":
        return self.graph.Transpose(self, perm=axes)

    def reshape(self, *sizes: "int | Value") -> "Value":
        """A size that is a Value has the shape [1]. A size of 0 keeps that axis as it is."""
        if all(isinstance(size, int) for size in sizes):
            return self.graph.Reshape(self, sizes)
        return self.graph.Reshape(self, self.graph.Concat(*(_listed(size) for size in sizes), axis=0))

    def size(self, axis: int) -> "Value":
        return self.graph.Shape(self, start=axis, end=axis + 1)

    def part(self, axis: int, start: "int | Value", end: "int | Value") -> "Value":
        return self.graph.Slice(self, _listed(start), _listed(end), [axis])


def _listed(size: int | Value) -> list[int] | Value:
    return [size] if isinstance(size, int) else size


class Graph:
    """An attribute with a capital letter is the operator of that name. Python's numbers become constants."""

    def __init__(self, proto: onnx.GraphProto) -> None:
        self.proto = proto
        self._numbers = itertools.count()

    def __getattr__(self, operator: str) -> Callable[..., Value]:
        if not operator[0].isupper():
            raise AttributeError(operator)
        return lambda *inputs, **attributes: self.node(operator, *inputs, **attributes)

    def node(self, operator: str, *inputs: Any, **attributes: Any) -> Value:
        names = [(value if isinstance(value, Value) else self.constant(value)).name for value in inputs]
        output = self._new(operator)
        # onnxruntime 1.18 names a fused node after its parts, and refuses the model if two such names are equal.
        self.proto.node.append(helper.make_node(operator, names, [output.name], output.name, **attributes))
        return output

    def constant(self, value: Any) -> Value:
        array = np.asarray(value)
        constant = self._new("constant")
        array = array.astype(np.float32 if array.dtype.kind == "f" else np.int64)
        self.proto.initializer.append(numpy_helper.from_array(array, constant.name))
        return constant

    def weight(self, stored: np.ndarray) -> Value:
        """A tensor as `tensorfile.views` gives it. bf16 stays bf16 in the file, and a runtime widens it on loading.

        In float32 the published bases would take 2.0 and 2.1 GB, where a file can hold 2.1.
        """
        if stored.dtype != np.uint16:
            return self.constant(stored)
        weight = self._new("weight")
        self.proto.initializer.add(
            name=weight.name, data_type=TensorProto.BFLOAT16, dims=stored.shape, raw_data=stored.tobytes()
        )
        return weight.float()

    def _new(self, kind: str) -> Value:
        return Value(self, f"{kind}_{next(self._numbers)}")
