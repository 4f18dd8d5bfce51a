"""The offsets that remain between a visible and a NIR image after a homography.

Both images are resampled to a common grid, which covers their overlap. Square patches are then
compared by the directions of their edges, which do not depend on the spectral band.
"""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from devkit.arrays import Array, Bools, Floats
from devkit.calibration.edges import edge_directions
from devkit.calibration.nir.fitting import Matches, mapped
from devkit.calibration.nir.pyramid import Pyramid, scaling
from devkit.formats.images import Size

_WINDOW = 40  # grid pixels: a patch and the range of the search around it
_MAX_PATCHES = 400
_MIN_OVERLAP = 0.15  # of the image that it covers more of
_MAX_ZOOM = 16.0
_MIN_CORRELATION = 0.15
_MAX_RIVAL = 0.75  # of a peak's height
_MIN_ROUNDNESS = 0.1  # the ratio of a peak's curvatures; on a straight edge it is 0


@dataclass(frozen=True, eq=False)
class ViewOverlap:
    """The part of the visible image that the NIR image covers."""

    vis_from_nir: Floats
    points: Floats
    """(N, 2) visible points that are spread evenly over it."""
    zoom: float
    """The number of visible pixels along the side of one NIR pixel."""
    side: float
    """The side of a square of the same area, in visible pixels."""

    @classmethod
    def of(cls, vis_from_nir: Floats, vis_size: Size, nir_size: Size) -> "ViewOverlap | None":
        """Find the overlap, or return None if no two cameras side by side have this homography."""
        if not np.isfinite(vis_from_nir).all() or np.linalg.cond(vis_from_nir) > 1e12:
            return None
        axes = (np.linspace(0, length - 1, 48) for length in vis_size)
        points = np.dstack(np.meshgrid(*axes)).reshape(-1, 2)
        inverse = np.asarray(np.linalg.inv(vis_from_nir), np.float64)
        depths, in_nir = points @ inverse[2, :2] + inverse[2, 2], mapped(inverse, points)
        inside = ((in_nir > -1) & (in_nir < nir_size)).all(axis=1)
        if inside.sum() < 16 or not 0 < depths[inside].min() / depths[inside].max() < np.inf:
            return None
        zooms = np.sqrt(np.abs(depths[inside] ** 3 / np.linalg.det(inverse)))
        zoom, area = float(np.median(zooms)), inside.mean() * np.prod(vis_size)
        share = max(inside.mean(), area / zoom**2 / np.prod(nir_size))
        if (
            share < _MIN_OVERLAP
            or np.ptp(np.log(zooms)) > 1.5
            or not 1 / _MAX_ZOOM < zoom < _MAX_ZOOM
        ):
            return None
        return cls(vis_from_nir, points[inside], zoom, float(np.sqrt(area)))

    @property
    def finest_side(self) -> float:
        """The `side` in the pixels of the camera that has the lower resolution."""
        return self.side / max(self.zoom, 1)


@dataclass(frozen=True, eq=False)
class EdgePair:
    """The edge directions of both images on one grid. They are 0 where an image has no pixels."""

    vis: Array
    nir: Array
    vis_from_grid: Floats
    nir_from_grid: Floats

    @classmethod
    def of(cls, vis: Pyramid, nir: Pyramid, overlap: ViewOverlap, side: float) -> "EdgePair":
        """Resample two images, so that their overlap has the area of a square with this side."""
        scale = side / overlap.side
        low, high = overlap.points.min(axis=0), overlap.points.max(axis=0)
        width, height = np.ceil((high - low) * scale).astype(int).clip(min=_WINDOW).tolist()
        from_vis = scaling(scale)
        from_vis[:2, 2] = -low * scale
        from_nir = from_vis @ overlap.vis_from_nir
        return cls(
            _edges(vis, from_vis, (width, height), scale),
            _edges(nir, from_nir, (width, height), scale * overlap.zoom),
            *np.asarray(np.linalg.inv([from_vis, from_nir]), np.float64),
        )

    def matches(self, reach: int) -> Matches:
        """Find each NIR patch in the visible image, up to `reach` grid pixels from its place.

        Returns:
            The patches that fit in one place only, unlike blank ones and those on a straight edge.
            They do not overlap, so each is a separate piece of evidence.
        """
        patch = _WINDOW - 2 * reach
        step = max(patch, int(np.sqrt(self.vis.size / _MAX_PATCHES)))
        starts = (np.arange((n - patch) % step // 2, n - patch + 1, step) for n in self.vis.shape)
        top, left = (part.ravel() for part in np.meshgrid(*starts))
        windows = sliding_window_view(np.pad(self.vis, reach), (_WINDOW, _WINDOW))[top, left]
        patches = sliding_window_view(self.nir, (patch, patch))[top, left]
        scores = _correlations(windows, patches)
        is_clear, offsets, weights = _peaks(scores)
        centers = np.column_stack([left, top])[is_clear] + (patch - 1) / 2
        return Matches(
            mapped(self.vis_from_grid, centers + offsets[is_clear] - reach),
            mapped(self.nir_from_grid, centers),
            weights[is_clear],
            tolerance=float(self.vis_from_grid[0, 0]),
        )

    def repetition(self) -> float:
        """Divide the best fit at a large shift by the fit in place. Near 1, a pattern repeats."""
        height, width = self.vis.shape
        shape = [cv2.getOptimalDFTSize(length * 3 // 2) for length in (height, width)]

        def correlate(one: Array, other: Array) -> Floats:
            product = np.fft.fft2(one, shape) * np.fft.fft2(other, shape).conj()
            return np.asarray(np.fft.ifft2(product).real)

        shared = correlate(np.abs(self.vis), np.abs(self.nir))
        scores = correlate(self.vis, self.nir) / shared.clip(min=0.5 * shared[0, 0] + 1e-9)
        scores = np.roll(scores, (3, 3), (0, 1))
        in_place, scores[:7, :7] = scores[:7, :7].max(), 0
        return float(scores.max() / max(in_place, 1e-9))


def _edges(image: Pyramid, grid_from_image: Floats, size: Size, scale: float) -> Array:
    grey = image.resampled(grid_from_image, size, scale).astype(np.float32)
    field = edge_directions(cv2.GaussianBlur(grey, (5, 5), 0.7), gain=2.0)
    # Two pixels at the border are left out, since their gradients depend on what lies beyond it.
    inner = np.array([[0, 0], [1, 0], [1, 1], [0, 1]]) * np.subtract(image.size, 1 + 4 / scale)
    in_grid = mapped(grid_from_image, inner + 2 / scale).clip(-1e6, 1e6)
    inside = np.zeros(field.shape, np.uint8)
    cv2.fillConvexPoly(inside, np.rint(in_grid).astype(np.int32), (1,))
    return np.asarray(field * inside)


def _correlations(windows: Array, patches: Array) -> Floats:
    """Correlate each patch with each place in its window. An exact copy scores about 1."""
    patch = patches.shape[1]
    places = _WINDOW - patch + 1
    spectra = np.fft.fft2(windows) * np.fft.fft2(patches, (_WINDOW, _WINDOW)).conj()
    sums = np.fft.ifft(np.fft.ifft(spectra)[..., :places], axis=1)[:, :places].real
    middle = windows[:, places // 2 :, places // 2 :][:, :patch, :patch]
    norms = np.linalg.norm(middle, axis=(1, 2)) * np.linalg.norm(patches, axis=(1, 2))
    return np.asarray(sums / (norms[:, None, None] + 0.5), np.float64)


def _peaks(scores: Floats) -> tuple[Bools, Floats, Floats]:
    """Locate the peak of each (n, n) correlation.

    Returns:
        Whether each peak is clear, its (N, 2) column and row to a fraction of a pixel, and its
        (N, 2, 2) weight, which is larger for a higher peak and along its steeper direction.
    """
    count, size, _ = scores.shape
    v, u = np.divmod(scores[:, 1:-1, 1:-1].reshape(count, -1).argmax(axis=1), size - 2)
    near = sliding_window_view(scores, (3, 3), axis=(1, 2))[np.arange(count), v, u]
    height, across, down = near[:, 1, 1], near[:, 1], near[:, :, 1]
    slope = np.column_stack([across[:, 2] - across[:, 0], down[:, 2] - down[:, 0]]) / 2
    uu, vv = 3 * height - across.sum(axis=1), 3 * height - down.sum(axis=1)
    uv = (near[:, 0, 2] + near[:, 2, 0] - near[:, 0, 0] - near[:, 2, 2]) / 4
    curvature = np.array([[uu, uv], [uv, vv]]).transpose(2, 0, 1)
    flattest, steepest = np.linalg.eigvalsh(curvature).T
    rows, columns = (np.abs(np.arange(size) - 1 - at[:, None]) > 2 for at in (v, u))
    rival = np.where(rows[:, :, None] | columns[:, None], scores, 0).max(axis=(1, 2))
    is_clear = (height > _MIN_CORRELATION) & (height >= near.max(axis=(1, 2)))
    is_clear &= (rival < _MAX_RIVAL * height) & (flattest > _MIN_ROUNDNESS * np.abs(steepest))
    curvature[~is_clear] = np.eye(2)
    fraction = np.linalg.solve(curvature, slope[..., None])[..., 0].clip(-1, 1)
    return is_clear, np.column_stack([u, v]) + 1 + fraction, curvature * height[:, None, None]
