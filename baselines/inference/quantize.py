"""Quantise an ONNX graph to int8, with ONNX Runtime's tools. This module needs no torch.

Convolutions get 8-bit activations with the full ranges that some frames give. A transformer's
matrix products find their ranges at run time, since a few tokens are far larger than the rest.
"""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import onnx

from baselines.inference.int8_weights import with_int8_weights
from baselines.inference.onnx_backend import INPUT, as_levels
from devkit.arrays import Array, Floats32

_BETWEEN_CONVOLUTIONS = "Add", "Clip", "Concat", "MaxPool", "Relu", "Resize"


def quantized(model: onnx.ModelProto, frames: Sequence[Array]) -> onnx.ModelProto:
    """Quantise a float32 model. `frames` are (H, W, C) pixels, as the network gets them."""
    from onnxruntime import quantization  # after `onnx_backend` has turned the telemetry off

    model = with_int8_weights(model, frames)
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "model.onnx"
        onnx.save(model, file)
        quantization.quantize_static(
            file,
            file,
            _CalibrationFrames(frames),
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
            op_types_to_quantize=["Conv", *_BETWEEN_CONVOLUTIONS],
            nodes_to_quantize=_convolutional_nodes(model.graph),
        )
        if products := _weighted_products(model.graph):
            quantization.quantize_dynamic(
                file, file, ["MatMul"], per_channel=True, nodes_to_quantize=products
            )
        return onnx.load(file)


class _CalibrationFrames:
    """The frames as ONNX Runtime's calibration reads them."""

    def __init__(self, frames: Sequence[Array]) -> None:
        self._frames = iter(frames)

    def get_next(self) -> dict[str, Floats32] | None:
        pixels = next(self._frames, None)
        return None if pixels is None else {INPUT: as_levels(pixels)}


def _convolutional_nodes(graph: onnx.GraphProto) -> list[str]:
    """Name the convolutions, and the simple nodes that lie on a path from one to another."""
    after, before = set[str](), set[str]()
    for node in graph.node:
        if node.op_type == "Conv" or (_is_simple(node) and after.intersection(node.input)):
            after.update(node.output)
    names = []
    for node in reversed(graph.node):
        if node.op_type == "Conv" or (_is_simple(node) and before.intersection(node.output)):
            before.update(node.input)
            names += [node.name] * bool(after.intersection(node.output))
    return names


def _is_simple(node: onnx.NodeProto) -> bool:
    return node.op_type in _BETWEEN_CONVOLUTIONS


def _weighted_products(graph: onnx.GraphProto) -> list[str]:
    weights = {tensor.name for tensor in graph.initializer}
    return [n.name for n in graph.node if n.op_type == "MatMul" and n.input[1] in weights]
