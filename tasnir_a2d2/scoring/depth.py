"""The task `depth`, which compares a depth map with the lidar returns that the camera sees."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from typing_extensions import override

from devkit.arrays import Array, Floats, Ints
from devkit.core.sample import Sample
from devkit.errors import MissingError, RequestError
from devkit.formats import images
from devkit.formats.npz import read_npy
from devkit.geometry.depth import nearest_returns, project_visible
from devkit.metrics.depth import FIGURES, MIN_DEPTH_M, as_scored, depth_errors
from devkit.metrics.precision import mean_of_present
from devkit.metrics.ranges import MAX_RANGE_M, RANGE_COUNT, range_names
from devkit.storage import File
from tasnir_a2d2.scoring.segmentation import fitted_to
from tasnir_a2d2.scoring.task import Figure, Row, SceneBootstrap, ScoringTask, Summary, as_array

_PNG_STEPS_PER_METRE = 256
_TITLES = "AbsRel", "SqRel", "RMSE", "RMSE log", "SILog", "d < 1.25", "d < 1.25^2", "d < 1.25^3"
_HINT_FROM_ABS_REL = 0.5

DepthMap = tuple[Array, float]
"""An (H, W) prediction as it is stored, and the metres of its unit."""


@dataclass(frozen=True)
class DepthOutcome:
    """The true and the predicted depth in metres at a frame's N scored returns."""

    sample: Sample
    pixels: Ints
    """(N,) the flat index of each return's pixel."""
    truth: Floats
    predicted: Floats
    depth_map: Array
    """The whole (H, W) prediction in metres, before any median scaling."""


@dataclass(frozen=True)
class DepthTask(ScoringTask[DepthMap, tuple[Floats, int]]):
    """Depth estimation. A frame's counts are its `depth_errors` and its returns without depth."""

    name = "depth"
    title = "Depth errors"
    figures = tuple(
        Figure(name, title, 2 if name == "silog" else 3, not name.startswith("delta"))
        for name, title in zip(FIGURES, _TITLES, strict=True)
    )
    frame_figure = figures[0]
    counted = "returns"

    median_scaling: bool = False

    @property
    @override
    def needs(self) -> tuple[str, ...]:
        return ("lidar",)

    @override
    def settings(self) -> dict[str, Any]:
        return {"depth_m": [MIN_DEPTH_M, MAX_RANGE_M], "median_scaling": self.median_scaling}

    @override
    def read(self, file: File, sample: Sample) -> DepthMap:
        if not file.name.lower().endswith(".png"):
            return self.checked(read_npy(file), sample)
        if (stored := images.read(file)).dtype != np.uint16 or stored.ndim != 2:
            raise RequestError("is no depth map, which has one 16-bit channel of metres times 256")
        return fitted_to(stored, sample, "image"), 1 / _PNG_STEPS_PER_METRE

    @override
    def checked(self, value: Any, sample: Sample) -> DepthMap:
        metres = fitted_to(as_array(value), sample, "image")
        if metres.dtype.kind != "f":
            raise RequestError(
                f"holds {metres.dtype} values. Give metres as floating-point numbers"
            )
        if np.isnan(metres.min()):
            raise RequestError(f"has NaN in {np.isnan(metres).sum():,} pixels")
        return metres, 1.0

    @override
    def count(self, sample: Sample, prediction: DepthMap) -> tuple[float, tuple[Floats, int]]:
        _, truth, raw = self._at_returns(sample, prediction)
        errors = depth_errors(truth, as_scored(truth, raw, median_scaling=self.median_scaling))
        return float(errors[0, 0]), (errors, int(np.count_nonzero(raw <= 0)))

    @override
    def summarize(
        self, counts: Iterable[tuple[int, tuple[Floats, int]]], bootstrap: SceneBootstrap
    ) -> Summary:
        errors, empty = np.empty((len(bootstrap.groups), 1 + RANGE_COUNT, len(FIGURES) + 1)), 0
        for position, (of_frame, without_depth) in counts:
            errors[position], empty = of_frame, empty + without_depth
        if not (scored := errors[:, 0, -1] > 0).any():
            raise MissingError(f"No frame has a visible return from 1 to {MAX_RANGE_M} m.")
        means, returns = mean_of_present(errors[..., :-1]), errors[..., -1].sum(0).astype(int)
        rows: list[Row] = [dict(zip(FIGURES, row, strict=True)) for row in means.tolist()]
        sums = np.zeros((bootstrap.count, len(FIGURES)))
        np.add.at(sums, groups := bootstrap.groups[scored], errors[scored, 0, :-1])
        with np.errstate(invalid="ignore"):
            frames = bootstrap.weights @ np.bincount(groups, minlength=bootstrap.count)
            resampled = (bootstrap.weights @ sums).T / frames
        notes = {
            f"Frames without a scored return are left out: {(~scored).sum():,}.": not scored.all(),
            f"The predictions are 0 or less at {empty:,} of {returns[0]:,} returns, where they "
            f"count as {MIN_DEPTH_M} m.": empty,
        }
        ranges = zip(range_names(), rows[1:], returns[1:].tolist(), strict=True)
        return Summary(
            rows[0],
            dict(zip(FIGURES, resampled, strict=True)),
            by_range={name: {**row, "count": count} for name, row, count in ranges},
            notes=tuple(note for note, applies in notes.items() if applies),
        )

    @override
    def outcome(self, sample: Sample, prediction: DepthMap) -> DepthOutcome:
        pixels, truth, raw = self._at_returns(sample, prediction)
        scored = as_scored(truth, raw, median_scaling=self.median_scaling)
        return DepthOutcome(
            sample, pixels, truth, scored, prediction[0] * np.float32(prediction[1])
        )

    @override
    def hints(self, summary: Summary, pairs: Iterable[tuple[Sample, DepthMap]]) -> tuple[str, ...]:
        if summary.figures["abs_rel"] < _HINT_FROM_ABS_REL:
            return ()
        truth, raw = np.hstack([self._at_returns(*pair)[1:] for pair in pairs])
        truth, raw = truth[usable := (raw > 0) & (raw < np.inf)], raw[usable]
        if len(truth) < 2 or not raw.std() or not truth.std():
            return ()
        if np.corrcoef(np.log(truth), np.log(raw))[0, 1] < -0.5:
            return ("The predictions fall as the true depth rises. Are they disparities?",)
        if self.median_scaling or 0.7 < (ratio := np.median(raw / truth)) < 1.4:
            return ()
        return (
            f"The predictions are about {ratio:.3g} times the true depth. They must be in metres. "
            "For a model without a metric scale, use --median-scaling.",
        )

    def _at_returns(self, sample: Sample, prediction: DepthMap) -> tuple[Ints, Floats, Floats]:
        """Return the pixels of the scored returns, with their true and their predicted depths."""
        camera, (values, unit) = sample.camera, prediction
        pixels, truth = nearest_returns(camera, project_visible(camera, sample.lidar(), sample.rig))
        pixels, truth = pixels[kept := (truth > MIN_DEPTH_M) & (truth < MAX_RANGE_M)], truth[kept]
        predicted = values[np.divmod(pixels, camera.width)].astype(np.float64) * unit
        return pixels, truth.astype(np.float64), predicted
