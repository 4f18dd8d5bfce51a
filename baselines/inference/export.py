"""Export a PyTorch network as an ONNX graph for images of any size."""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr
from io import StringIO
from textwrap import shorten
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from baselines.card import Card
from baselines.inference.modules import PixelNetwork, bin_means
from baselines.inference.onnx_backend import INPUT, OUTPUT, OnnxBackend, as_levels
from baselines.models import Network
from devkit.errors import RequestError

_OPSET = 18
# No stride divides these sides, so the trace takes each branch that pads or resizes.
_EXAMPLE_SIZE = 251, 317
_TRIAL_SIZES = (64, 64), (131, 75), (45, 350)
_TOLERANCE = 2e-3  # relative to the largest logit; rounding gives about 1e-6


def export_graph(network: Network, card: Card) -> onnx.ModelProto:
    """Convert a network, and compare the result with PyTorch on images of several sizes.

    Args:
        network: The network, in float32 on the CPU.
        card: Its card.

    Returns:
        The graph, without metadata.

    Raises:
        RequestError: The network cannot be converted, or the result differs at some size.
    """
    module = PixelNetwork(network, card)
    try:
        _compare(model := _traced(module), module)
    except Exception as error:  # the errors of the exporter and ONNX Runtime have no common class
        cause = shorten(str(error.__cause__ or error), 400)
        raise RequestError(
            f"The model {card.recipe.model} cannot be exported for any image size ({cause}). A "
            "common cause is code that branches on the size or the values of the image."
        ) from error
    return model


def _compare(model: onnx.ModelProto, module: PixelNetwork) -> None:
    """Raise `ValueError` if the graph's logits differ from PyTorch's at one of the trial sizes."""
    backend = OnnxBackend(model.SerializeToString(), threads=torch.get_num_threads())
    for height, width in _TRIAL_SIZES:
        shape = height, width, module.channels
        pixels = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
        with torch.no_grad():
            expected = module(torch.from_numpy(as_levels(pixels)))[0].numpy()
        error = np.abs(backend.logits(pixels) - expected).max() / np.abs(expected).max()
        if not error <= _TOLERANCE:
            raise ValueError(f"at {width}x{height}, its logits differ by {error:.1%}")


def _traced(module: PixelNetwork) -> onnx.ModelProto:
    example = torch.zeros(1, *_EXAMPLE_SIZE, module.channels)
    sides = dict.fromkeys((1, 2), torch.export.Dim.DYNAMIC)
    with quiet(), torch.no_grad():
        program = torch.onnx.export(
            _Exportable(module).eval(),
            (example,),
            input_names=[INPUT],
            output_names=[OUTPUT],
            opset_version=_OPSET,
            dynamic_shapes=(sides,),
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    model: onnx.ModelProto = program.model_proto
    for value, axis in (model.graph.input[0], 1), (model.graph.output[0], 2):
        height, width = value.type.tensor_type.shape.dim[axis : axis + 2]
        height.dim_param, width.dim_param = "height", "width"
    # The exporter's notes hold the paths and the source lines of this machine.
    del model.graph.value_info[:], model.graph.metadata_props[:]
    for part in *model.graph.node, *model.graph.input, *model.graph.output:
        del part.metadata_props[:]
    return model


class _Exportable(nn.Module):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, image: Tensor) -> Tensor:
        with _PoolingByMatrices():
            logits: Tensor = self.module(image)
        return logits


class _PoolingByMatrices(TorchFunctionMode):
    """A mode that replaces adaptive pooling, which ONNX has only for fixed sizes, in any model."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is functional.adaptive_avg_pool2d:
            return bin_means(*args, *(kwargs or {}).values())
        return func(*args, **kwargs or {})


@contextmanager
def quiet() -> Iterator[None]:
    """Hide the warnings and logs of the ONNX tools, which are about their own code."""
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(StringIO()):
            yield
    finally:
        logging.disable(level)
