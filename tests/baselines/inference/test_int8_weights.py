"""A residual block with one channel that is far larger than the others."""

import numpy as np
import pytest

pytest.importorskip("onnx")

from onnx import numpy_helper, parser

from baselines.inference.onnx_backend import OnnxBackend
from baselines.inference.quantize import quantized

BLOCK = """
<ir_version: 10, opset_import: ["": 18]>
block (float[1, H, W, 3] image) => (float[1, 3, H, W] logits) {
    [planes] planes = Transpose<perm = [0, 3, 1, 2]>(image)
    [stem] stem = Conv(planes, w_stem)
    [first] first = Relu(stem)
    [grouped] grouped = Conv<group = 2, pads = [1, 1, 1, 1]>(first, w_grouped)
    [sum] sum = Add(grouped, first)
    [second] second = Relu(sum)
    [head] logits = Conv(second, w_head)
}
"""


def test_small_channels_survive_beside_a_large_one_on_any_cpu(monkeypatch):
    random, model = np.random.default_rng(0), parser.parse_model(BLOCK)
    sizes = np.array([40, 1, 1, 1, 1, 1])[:, None, None, None]
    input_sizes = sizes.reshape(2, 3, 1, 1).repeat(3, 0)
    weights = {
        "w_stem": random.uniform(size=(6, 3, 1, 1)) * sizes,
        "w_grouped": random.normal(0, 0.1, (6, 3, 3, 3)) * sizes / input_sizes,
        "w_head": random.normal(size=(3, 6, 1, 1)) / sizes.reshape(1, 6, 1, 1),
    }
    for name, values in weights.items():
        model.graph.initializer.append(numpy_helper.from_array(np.float32(values), name))
    *frames, unseen = random.integers(0, 256, (5, 32, 32, 3), np.uint8)
    files = [graph.SerializeToString() for graph in (model, quantized(model, frames))]
    fp32, int8 = (OnnxBackend(file).logits(unseen) for file in files)
    assert (int8 - fp32).std() < 0.02 * fp32.std()
    monkeypatch.setattr("baselines.inference.onnx_backend._has_vnni", lambda: False)
    np.testing.assert_array_equal(OnnxBackend(files[1]).logits(unseen), int8)
