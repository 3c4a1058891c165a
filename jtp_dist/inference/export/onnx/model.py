"""The ONNX file: its inputs and outputs, and the loop over a batch's images."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper

from jtp_dist.errors import InputError
from jtp_dist.images.decoder import Preprocessing
from jtp_dist.inference.export.move import Move
from jtp_dist.inference.export.onnx.graph import Graph, Value
from jtp_dist.inference.export.onnx.network import Network
from jtp_dist.inference.export.onnx.pixels import from_square, square_side
from jtp_dist.model.base import Base
from jtp_dist.version import VERSION

# clanker-hydrus-tagger pins onnxruntime 1.18, which reads these.
_OPSET = 20
_IR_VERSION = 9
_MOST_BYTES = 2**31 - 2**24  # A protobuf message's limit, less room for the nodes and the labels.


def write_onnx(
    base: Base,
    arrays: Mapping[str, np.ndarray],
    moves: Sequence[Move],
    preprocessing: Preprocessing,
    square: bool,
    metadata: Mapping[str, str],
    path: Path,
) -> None:
    """`arrays` are the merged base's tensors with the heads as they were trained, and `moves` has one for each tag.

    With `square` the graph is for the apps: it takes their white square, and gives only the moved probabilities.
    """
    size = sum(len(array.flat) * (2 if array.dtype == np.uint16 else 4) for array in arrays.values())
    if size > _MOST_BYTES:
        raise InputError(f"the weights take {size / 1e9:.1f} GB, which is too much for an ONNX file. Use a bf16 base.")
    model = helper.make_model(
        helper.make_graph([], "tagger", [], []),
        opset_imports=[helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
        producer_name="jtp_dist",
        producer_version=VERSION,
    )
    helper.set_model_props(model, dict(metadata))
    side = square_side(preprocessing.max_seqlen)
    kind = TensorProto.FLOAT if square else TensorProto.UINT8
    shape: list[str | int] = [side, side, 3] if square else ["height", "width", 3]
    outputs = ["moved_probabilities"] if square else ["probabilities", "moved_probabilities"]
    model.graph.input.append(helper.make_tensor_value_info("pixels", kind, ["batch", *shape]))
    model.graph.output.extend(
        helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", len(moves)]) for name in outputs
    )

    # Each image of a batch has a grid of its own. The body is built in place, since it holds a gigabyte.
    model.graph.node.append(helper.make_node("Scan", ["pixels"], outputs, num_scan_inputs=1))
    body = model.graph.node[0].attribute.add(name="body", type=onnx.AttributeProto.GRAPH).g
    body.name = "one_image"
    body.input.append(helper.make_tensor_value_info("image", kind, shape))
    g = Graph(body)
    image = Value(g, "image")
    network = Network(g, base, arrays)
    logits = network.logits(network.features(from_square(image, preprocessing) if square else image.float()))
    shifts, scales = np.array(moves, np.float32).T
    for name in outputs:
        own = g.Sigmoid(logits if name == "probabilities" else (logits + shifts) * scales)
        body.output.append(helper.make_tensor_value_info(own.name, TensorProto.FLOAT, [len(moves)]))
    path.write_bytes(model.SerializeToString())
    base.check_unchanged()
