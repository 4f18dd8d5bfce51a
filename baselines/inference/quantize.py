"""Quantise an ONNX graph to int8, with ONNX Runtime's tools. This module needs no torch.

Convolutions get 8-bit activations with the full ranges that some frames give. A transformer's
matrix products find their ranges at run time, since a few tokens are far larger than the rest.

Plain rounding of the weights shifts each channel's mean, and that causes most of the loss. So the
errors of each kernel are made to cancel (SQuant; Guo et al., 2022), and the shift that remains is
taken out of the bias (Nagel et al., 2019).
"""

import tempfile
from collections.abc import Sequence
from copy import deepcopy
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from baselines.inference.onnx_backend import INPUT, OnnxBackend, as_levels
from devkit.arrays import Array, Floats32

_LARGEST_WEIGHT = 127
_BETWEEN_CONVOLUTIONS = "Add", "Clip", "Concat", "MaxPool", "Relu", "Resize"


def quantized(model: onnx.ModelProto, frames: Sequence[Array]) -> onnx.ModelProto:
    """Quantise a float32 model. `frames` are (H, W, C) pixels, as the network gets them."""
    from onnxruntime import quantization  # after `onnx_backend` has turned the telemetry off

    model = deepcopy(model)
    _round_weights(model, frames)
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "model.onnx"
        onnx.save(model, file)
        quantization.quantize_static(
            file,
            file,
            _Calibration(frames),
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


class _Calibration:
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


def _round_weights(model: onnx.ModelProto, frames: Sequence[Array]) -> None:
    """Move the weights of each convolution onto their int8 grid, and correct its bias."""
    tensors = {tensor.name: tensor for tensor in model.graph.initializer}
    nodes = [n for n in model.graph.node if n.op_type == "Conv" and n.input[1] in tensors]
    means = _channel_means(model, sorted({node.input[0] for node in nodes}), frames)
    for node in nodes:
        weights = numpy_helper.to_array(tensors[node.input[1]])
        rounded = _rounded(weights)
        mean = means[node.input[0]].reshape(-1, 1, weights.shape[1])  # by group
        errors = (rounded - weights).reshape(len(mean), -1, mean.shape[2], weights[0, 0].size)
        bias = -(errors.sum(3) * mean).sum(2).ravel()
        if len(node.input) > 2:
            bias += numpy_helper.to_array(tensors[node.input[2]])
        # The tensors get new names, since convolutions may share them.
        del node.input[1:]
        for name, values in (f"{node.name}.weight", rounded), (f"{node.name}.bias", bias):
            model.graph.initializer.append(numpy_helper.from_array(values, name))
            node.input.append(name)
    used = {name for node in model.graph.node for name in node.input}
    for name in tensors.keys() - used:
        model.graph.initializer.remove(tensors[name])


def _rounded(weights: Floats32) -> Floats32:
    """Round (outputs, inputs, h, w) weights to int8 steps, so that each kernel keeps its sum."""
    kernels = weights.reshape(*weights.shape[:2], -1)
    steps = np.abs(kernels).max((1, 2), keepdims=True).clip(min=1e-12) / _LARGEST_WEIGHT
    levels = np.round(exact := kernels / steps)
    errors = levels - exact
    excess = np.round(errors.sum(2, keepdims=True))
    # The weights that were closest to being rounded the other way are moved by one step.
    ranks = np.argsort(np.argsort(-errors * np.sign(excess), axis=2), axis=2)
    levels -= np.sign(excess) * (ranks < np.abs(excess))
    return np.asarray(levels * steps, np.float32).reshape(weights.shape)


def _channel_means(
    model: onnx.ModelProto, names: Sequence[str], frames: Sequence[Array]
) -> dict[str, Floats32]:
    """Measure the mean of each channel of some (N, C, ...) tensors of a model."""
    probed, outputs = deepcopy(model), [f"{name}.mean" for name in names]
    for name, output in zip(names, outputs, strict=True):
        probed.graph.node.append(helper.make_node("GlobalAveragePool", [name], [output]))
        probed.graph.output.append(helper.make_empty_tensor_value_info(output))
    session = OnnxBackend(probed.SerializeToString()).network
    results = zip(*(session.run(outputs, {INPUT: as_levels(f)}) for f in frames), strict=True)
    return {
        name: np.concatenate(means).mean(0).ravel()
        for name, means in zip(names, results, strict=True)
    }
