"""Any chain of crops and resizes, collapsed into one step."""

from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np

from devkit.arrays import Floats
from devkit.errors import RequestError


@dataclass(frozen=True)
class Window:
    """A grid of `width` x `height` pixels laid over a source image.

    `left` and `top` are its outer corner, and the steps its pixel size, all in source pixels.
    They are fractions, so that a chain that ends on whole source pixels is known to.
    """

    width: int
    height: int
    left: Fraction = Fraction(0)
    top: Fraction = Fraction(0)
    step_u: Fraction = Fraction(1)
    step_v: Fraction = Fraction(1)

    def cropped(self, left: int, top: int, width: int, height: int) -> "Window":
        if left + width > self.width or top + height > self.height:
            raise RequestError(
                f"A crop of {width}x{height} at ({left}, {top}) does not fit "
                f"in {self.width}x{self.height} pixels."
            )
        corner = self.left + left * self.step_u, self.top + top * self.step_v
        return Window(width, height, *corner, self.step_u, self.step_v)

    def resized(self, width: int, height: int) -> "Window":
        step_u, step_v = self.step_u * self.width / width, self.step_v * self.height / height
        return replace(self, width=width, height=height, step_u=step_u, step_v=step_v)

    @property
    def matrix(self) -> Floats:
        """3x3, from source pixels to these."""
        scale_u, scale_v = 1 / self.step_u, 1 / self.step_v
        half = Fraction(1, 2)
        rows = [
            [scale_u, 0, (half - self.left) * scale_u - half],
            [0, scale_v, (half - self.top) * scale_v - half],
            [0, 0, 1],
        ]
        return np.array(rows, np.float64)

    def slices(self) -> tuple[slice, slice] | None:
        """The source rows and columns that it covers, if they are whole."""
        right, bottom = self.left + self.width * self.step_u, self.top + self.height * self.step_v
        if any(edge.denominator != 1 for edge in (self.left, self.top, right, bottom)):
            return None
        return slice(int(self.top), int(bottom)), slice(int(self.left), int(right))
