"""One calling convention around any segmentation model."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from baselines.models.layers import resize, resize_by_matrices
from devkit.errors import RequestError


class Network(nn.Module):
    """Takes images of any size, and gives float32 logits at that size.

    The input is padded to a multiple of the model's stride, so that its coarse grid stays aligned
    with the pixels.
    """

    def __init__(self, model: nn.Module, classes: int, stride: int) -> None:
        super().__init__()
        self.model = model
        self.classes = classes
        self.stride = stride

    def forward(self, images: Tensor) -> list[Tensor]:
        """(N, C, H, W) to (N, K, H, W) logits, then those of any auxiliary heads."""
        height, width = images.shape[-2:]
        if height % self.stride or width % self.stride:
            images = functional.pad(images, (0, -width % self.stride, 0, -height % self.stride))
        heads = self._heads(self.model(images))
        enlarge = resize_by_matrices if self.training and images.is_cuda else resize
        return [enlarge(head.float(), images.shape[-2:])[..., :height, :width] for head in heads]

    def _heads(self, output: Any) -> list[Tensor]:
        if isinstance(output, Mapping):
            output = [output[name] for name in ("out", "logits", "aux") if name in output]
        heads = list(output) if isinstance(output, list | tuple) else [output]
        shapes = [tuple(getattr(head, "shape", ())) for head in heads]
        if not shapes or any(len(shape) != 4 or shape[1] != self.classes for shape in shapes):
            raise RequestError(
                f"The model gave the shapes {shapes}. It must return (N, {self.classes}, h, w) "
                "logits: alone, before those of auxiliary heads, or in a dict under 'out'."
            )
        return heads
