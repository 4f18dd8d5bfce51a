"""Prepare the convolutions of an ONNX graph, so that int8 changes their results less.

All channels of an activation share one int8 range, but a few channels are far larger than the rest.
So the small ones are scaled up, and the next convolutions undo that (Nagel et al., 2019).

Plain rounding of the weights shifts each channel's mean. So the errors within each kernel are made
to cancel (SQuant; Guo et al., 2022), and the shift that remains is taken out of the bias.
"""

from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper, numpy_helper

from baselines.inference.onnx_backend import INPUT, OnnxBackend, as_levels
from devkit.arrays import Array, Floats32

_LARGEST_WEIGHT = 127
_BALANCE = 0.8  # 1 would make all channels equally large, but the next weights very unequal
_MAX_GAIN = 16


@dataclass(eq=False)
class _Convolution:
    """A convolution with constant weights, and what its input and output are on some frames."""

    node: onnx.NodeProto
    weights: Floats32
    """(outputs, inputs of a group, h, w)."""
    bias: Floats32
    input_means: Floats32
    """The mean of each input channel."""
    input_peaks: Floats32
    """The largest magnitude in each input channel."""
    output_peaks: Floats32
    """The same for the output if it is added to a shortcut, and so is quantised before a ReLU."""

    def scale_inputs(self, gains: Floats32) -> None:
        """Keep the result although each input channel is now multiplied by its gain."""
        self.weights = self.weights / self._for_each_kernel(gains)
        self.input_means = self.input_means * gains

    def scale_outputs(self, gains: Floats32) -> None:
        """Multiply each output channel by its gain."""
        self.weights, self.bias = self.weights * gains[:, None, None, None], self.bias * gains

    def round_weights(self) -> None:
        """Move the weights onto their int8 steps, and keep the mean of each output channel."""
        rounded = _rounded(self.weights)
        shifts = (rounded - self.weights) * self._for_each_kernel(self.input_means)
        self.weights, self.bias = rounded, self.bias - shifts.sum((1, 2, 3))

    def _for_each_kernel(self, values: Floats32) -> Floats32:
        """Arrange one value for each input channel as (outputs, inputs of a group, 1, 1)."""
        by_group = values.reshape(-1, self.weights.shape[1], 1, 1)
        return by_group.repeat(len(self.weights) // len(by_group), 0)


def with_int8_weights(model: onnx.ModelProto, frames: Sequence[Array]) -> onnx.ModelProto:
    """Return a float32 copy of a model, prepared on (H, W, C) frames as the network gets them."""
    model = deepcopy(model)
    graph, convolutions = model.graph, _convolutions(model, frames)
    for writers, readers in _channel_groups(graph, convolutions):
        measured = [r.input_peaks for r in readers] + [w.output_peaks for w in writers]
        peaks = np.max(measured, axis=0).clip(min=1e-12)
        gains = np.minimum((peaks.max() / peaks) ** np.float32(_BALANCE), _MAX_GAIN)
        for writer in writers:
            writer.scale_outputs(gains)
        for reader in readers:
            reader.scale_inputs(gains)
    for conv in convolutions:
        conv.round_weights()
        del conv.node.input[1:]  # the tensors get new names, since convolutions may share them
        for part, values in ("weight", conv.weights), ("bias", conv.bias):
            conv.node.input.append(name := f"{conv.node.name}.{part}")
            graph.initializer.append(numpy_helper.from_array(values, name))
    used = {name for node in graph.node for name in node.input}
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name not in used:
            del graph.initializer[index]
    return model


def _convolutions(model: onnx.ModelProto, frames: Sequence[Array]) -> list[_Convolution]:
    """Find the 2D convolutions with constant weights, and measure their inputs on the frames."""
    tensors = {tensor.name: tensor for tensor in model.graph.initializer}
    nodes = [
        node
        for node in model.graph.node
        if node.op_type == "Conv"
        and tensors.keys() >= set(node.input[1:])
        and len(tensors[node.input[1]].dims) == 4
    ]
    summands = {name for node in model.graph.node if node.op_type == "Add" for name in node.input}
    names = {n.input[0] for n in nodes} | summands.intersection(n.output[0] for n in nodes)
    means, peaks = _means_and_peaks(model, sorted(names), frames)
    found = []
    for node in nodes:
        weights, *bias = (numpy_helper.to_array(tensors[name]) for name in node.input[1:])
        zeros, source = np.zeros(len(weights), np.float32), node.input[0]
        measured = means[source], peaks[source], peaks.get(node.output[0], zeros)
        found.append(_Convolution(node, weights, bias[0] if bias else zeros, *measured))
    return found


def _means_and_peaks(
    model: onnx.ModelProto, names: Sequence[str], frames: Sequence[Array]
) -> tuple[dict[str, Floats32], dict[str, Floats32]]:
    """Measure the mean and the largest magnitude of each channel of some (N, C, H, W) tensors."""
    probed = deepcopy(model)
    outputs = [f"{name}.{figure}" for name in names for figure in ("mean", "peak")]
    probed.graph.output.extend(map(helper.make_empty_tensor_value_info, outputs))
    for name in names:
        probed.graph.node.append(helper.make_node("GlobalAveragePool", [name], [f"{name}.mean"]))
        probed.graph.node.append(helper.make_node("Abs", [name], [magnitude := f"{name}.abs"]))
        probed.graph.node.append(helper.make_node("GlobalMaxPool", [magnitude], [f"{name}.peak"]))
    session = OnnxBackend(probed.SerializeToString()).network
    results = zip(*(session.run(outputs, {INPUT: as_levels(f)}) for f in frames), strict=True)
    pooled = dict(zip(outputs, map(np.concatenate, results), strict=True))
    means = {name: pooled[f"{name}.mean"].mean(0).ravel() for name in names}
    return means, {name: pooled[f"{name}.peak"].max(0).ravel() for name in names}


def _channel_groups(
    graph: onnx.GraphProto, convolutions: Sequence[_Convolution]
) -> Iterator[tuple[list[_Convolution], list[_Convolution]]]:
    """Find the convolutions that write and that read each set of tensors with the same channels.

    Yields:
        The writers and the readers of each set that no other kind of node touches, such as the
        shortcuts of one stage of a ResNet.
    """
    groups = {name: {name} for node in graph.node for name in (*node.input, *node.output)}
    fixed = {value.name for value in (*graph.input, *graph.output, *graph.initializer)}
    known = {conv.node.name for conv in convolutions}
    for node in graph.node:
        if _keeps_channel_factors(node, graph):
            names = *node.input[: 2 if node.op_type == "Add" else 1], node.output[0]
            merged = set[str]().union(*(groups[name] for name in names))
            groups |= dict.fromkeys(merged, merged)
        elif node.name not in known and node.op_type != "Shape":
            fixed.update(node.input, node.output)
    for group in {min(group): group for group in groups.values()}.values():
        writers = [conv for conv in convolutions if conv.node.output[0] in group]
        readers = [conv for conv in convolutions if conv.node.input[0] in group]
        widths = {len(w.weights) for w in writers} | {len(r.input_peaks) for r in readers}
        if writers and readers and len(widths) == 1 and group.isdisjoint(fixed):
            yield writers, readers


def _keeps_channel_factors(node: onnx.NodeProto, graph: onnx.GraphProto) -> bool:
    """Tell whether a positive factor on an input channel only multiplies that output channel."""
    if node.op_type != "ReduceMean":
        return node.op_type in ("Add", "MaxPool", "Relu", "Resize")
    axes = (numpy_helper.to_array(t) for t in graph.initializer if t.name in node.input[1:])
    return any(set(values % 4) == {2, 3} for values in axes)


def _rounded(weights: Floats32) -> Floats32:
    """Round weights to their output channel's int8 steps, so that each kernel keeps its sum."""
    kernels = weights.reshape(*weights.shape[:2], -1)
    steps = np.abs(kernels).max((1, 2), keepdims=True).clip(min=1e-12) / _LARGEST_WEIGHT
    levels = np.round(exact := kernels / steps)
    errors = levels - exact
    excess = np.round(errors.sum(2, keepdims=True))
    # The weights that were closest to being rounded the other way are moved by one step.
    ranks = np.argsort(np.argsort(-errors * np.sign(excess), axis=2), axis=2)
    levels -= np.sign(excess) * (ranks < np.abs(excess))
    return np.asarray(levels * steps, np.float32).reshape(weights.shape)
