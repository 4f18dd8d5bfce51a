"""A frame with its predictions, as the sheet, the window and Rerun show it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from typing_extensions import override

from devkit.arrays import Array, Floats, UInt8s
from devkit.core.sample import Sample
from devkit.core.taxonomy import IGNORE, Color
from devkit.geometry.box import Box
from tasnir_a2d2.draw import canvas, overlays, predictions
from tasnir_a2d2.draw.moments import Moment
from tasnir_a2d2.draw.overlays import UNKNOWN, BoxColors, Legend
from tasnir_a2d2.scoring.depth import DepthOutcome
from tasnir_a2d2.scoring.predictions import Predictions
from tasnir_a2d2.scoring.segmentation import ClassOutcome
from tasnir_a2d2.scoring.task import DetectionOutcome

_PANEL_WIDTH = 960


@dataclass(frozen=True, eq=False)
class PredictedMoment(Moment):
    """A moment whose boxes, point colours and images show how a prediction fits the truth."""

    predicted: Predictions

    @property
    @override
    def task(self) -> str:
        return self.predicted.task.name

    @cached_property
    def outcome(self) -> predictions.Outcome:
        """The frame's prediction beside its truth."""
        return self.predicted.outcome(self.sample)  # type: ignore[no-any-return]

    @cached_property
    @override
    def boxes(self) -> list[Box]:
        return [box for box, _ in self._colored_boxes]

    @property
    @override
    def box_colors(self) -> BoxColors:
        return [color for _, color in self._colored_boxes]

    @property
    @override
    def box_names(self) -> list[tuple[str, Floats, Color]]:
        # The name of a true box that was found would lie on that of its hit.
        return [name for name in super().box_names if name[2] != predictions.TRUTH]

    @property
    @override
    def colorings(self) -> list[str]:
        of_classes = ["errors", "prediction"]
        # Coloured points would hide the colours of the boxes.
        own = {
            "masks": of_classes,
            "points": of_classes,
            "depth": ["prediction"],
            "boxes": ["none"],
        }
        return [*own.get(self.task, []), *super().colorings]

    @override
    def colors(self, by: str) -> UInt8s:
        if by in overlays.COLORINGS:
            return super().colors(by)
        if by == "none":
            return np.full((len(self.cloud or ()), 3), UNKNOWN, np.uint8)
        if isinstance(self.outcome, DepthOutcome):
            return overlays.by_distance(self._at_points(self.outcome.depth_map, np.nan))
        if by == "errors":
            return predictions.point_errors(self._point_classes)
        return overlays.class_colors(self._point_classes.predicted, self.sample.taxonomy)

    @override
    def legend(self, by: str) -> Legend:
        of_image = predictions.legend(self.outcome)
        if self.cloud is None or by == "none":
            return of_image
        if by == "errors":
            return predictions.legend(self._point_classes)
        if by == "prediction" and isinstance(self.outcome, ClassOutcome):
            ids = self._point_classes.predicted
            return overlays.class_legend(ids, self.sample.taxonomy, ("no class", UNKNOWN))
        shown = "depth" if by == "prediction" else by
        return of_image + overlays.point_legend(self.cloud, shown, self.sample)

    @override
    def annotated(self, image: UInt8s, view: Sample, by: str) -> UInt8s:
        if by == "prediction" and isinstance(self.outcome, ClassOutcome):
            return dict(predictions.panels(self.outcome, image.shape[1]))["prediction"]
        return predictions.with_errors(image, self.outcome)

    @override
    def page(self, color: str) -> UInt8s:
        outcome, figure = self.outcome, self.predicted.task.frame_figure
        panels = predictions.panels(outcome, _PANEL_WIDTH)
        if len(panels) % 2:
            image = canvas.to_width(overlays.image_or_blank(self.sample), _PANEL_WIDTH)
            panels.insert(0, ("image", image))
        body = canvas.grid([canvas.titled(panel, title) for title, panel in panels], 2)
        legends, title = [predictions.legend(outcome)], self.title
        if isinstance(outcome, ClassOutcome):
            ids = np.append(outcome.truth, outcome.predicted)
            legends.append(overlays.class_legend(ids, self.sample.taxonomy))
        if (score := self.predicted.frame_score(self.sample)) is not None:
            title += f"     {figure.title}: {score:.{figure.digits}f}"
        width = body.shape[1]
        below = [canvas.legend(entries, width) for entries in legends]
        return canvas.page([canvas.heading(title, width), body, *below])

    def errors(self) -> UInt8s:
        """Draw the errors on the frame's image, with their legend below it."""
        image = canvas.to_width(overlays.image_or_blank(self.sample), _PANEL_WIDTH)
        legend = canvas.legend(predictions.legend(self.outcome), _PANEL_WIDTH)
        return canvas.stacked([predictions.with_errors(image, self.outcome), legend])

    @property
    def mask(self) -> UInt8s | None:
        """The predicted (H, W) class ids of the task `masks`, or None for another task."""
        is_mask = isinstance(self.outcome, ClassOutcome) and self.outcome.predicted.ndim == 2
        return self.outcome.predicted if is_mask else None  # type: ignore[union-attr,return-value]

    @cached_property
    def _colored_boxes(self) -> list[tuple[Box, Color]]:
        if not (isinstance(self.outcome, DetectionOutcome) and self.outcome.in_3d):
            return []
        move = self.sample.transform_into("vehicle").apply
        return [(move(box), color) for box, color in predictions.colored_objects(self.outcome)]

    @cached_property
    def _point_classes(self) -> ClassOutcome:
        """The true and the predicted class of each point. A mask gives it that of its pixel."""
        assert isinstance(self.outcome, ClassOutcome)
        if self.mask is None:
            return self.outcome
        truth, predicted = (self._at_points(ids, IGNORE) for ids in (self.outcome.truth, self.mask))
        return ClassOutcome(self.sample, truth, predicted)

    def _at_points(self, pixels: Array, fill: float) -> Array:
        """Look up an (H, W) array at the points that the camera sees. The others get `fill`."""
        cloud, seen = self.sample.lidar(), self.sample.visible()
        values = np.full(len(cloud), fill, pixels.dtype)
        values[seen] = pixels[self.sample.camera.project(cloud[seen]).pixels()]
        return values
