"""A chain of crops and resizes, combined into one step."""

from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np

from devkit.arrays import Floats
from devkit.errors import RequestError


@dataclass(frozen=True)
class Window:
    """A grid of `width` x `height` pixels laid over a source image.

    `left` and `top` are its outer corner, and the steps are its pixel size, all in source pixels.
    They are exact fractions, so that rounding cannot hide that a window ends on whole pixels.
    """

    width: int
    height: int
    left: Fraction = Fraction(0)
    top: Fraction = Fraction(0)
    step_u: Fraction = Fraction(1)
    step_v: Fraction = Fraction(1)

    def cropped(self, left: int, top: int, width: int, height: int) -> "Window":
        """Crop the window to a rectangle of its own pixels, or raise `RequestError`."""
        if left + width > self.width or top + height > self.height:
            raise RequestError(
                f"A crop of {width}x{height} at ({left}, {top}) does not fit "
                f"in {self.width}x{self.height} pixels."
            )
        corner = self.left + left * self.step_u, self.top + top * self.step_v
        return Window(width, height, *corner, self.step_u, self.step_v)

    def resized(self, width: int, height: int) -> "Window":
        """Return a window that covers the same area with another number of pixels."""
        step_u, step_v = self.step_u * self.width / width, self.step_v * self.height / height
        return replace(self, width=width, height=height, step_u=step_u, step_v=step_v)

    @property
    def matrix(self) -> Floats:
        """The (3, 3) matrix that maps source pixel coordinates to those of the window."""
        half = Fraction(1, 2)  # pixel coordinates refer to centres, but `left` and `top` to corners
        u, v = (half - self.left) / self.step_u - half, (half - self.top) / self.step_v - half
        return np.array([[1 / self.step_u, 0, u], [0, 1 / self.step_v, v], [0, 0, 1]], np.float64)

    def slices(self) -> tuple[slice, slice] | None:
        """Return the source rows and columns that are covered, or None if an edge cuts a pixel."""
        right, bottom = self.left + self.width * self.step_u, self.top + self.height * self.step_v
        if any(edge.denominator != 1 for edge in (self.left, self.top, right, bottom)):
            return None
        return slice(int(self.top), int(bottom)), slice(int(self.left), int(right))
