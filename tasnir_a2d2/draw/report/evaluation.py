"""The report of `evaluate`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from devkit.arrays import Floats
from devkit.metrics.masks import Scores
from tasnir_a2d2.draw.predictions import legend, panels
from tasnir_a2d2.draw.report.page import render
from tasnir_a2d2.scoring.predictions import Predictions
from tasnir_a2d2.scoring.results import Comparison, Evaluation
from tasnir_a2d2.scoring.segmentation import ClassOutcome

_WORST_FRAMES, _PANEL_WIDTH = 8, 800


def report_page(comparison: Comparison, sets: Sequence[Predictions]) -> str:
    """Render the HTML of `report.html`, with a section for each set of predictions."""
    return render(
        "evaluation.html",
        comparison=comparison,
        task=sets[0].task,
        data=", ".join(sets[0].frames.roots),
        records=[result.as_dict() for result in comparison],
        worst=[_worst_frames(*pair) for pair in zip(comparison, sets, strict=True)],
        confusion_rows=_confusion_rows,
        curve_points=_curve_points,
    )


def _worst_frames(result: Evaluation, predictions: Predictions) -> dict[str, Any]:
    """Draw the worst frames, and list the colours that their pictures use."""
    frames, colors, classes = [], [], set[int]()
    for key in result.worst_frames(_WORST_FRAMES):
        outcome = predictions.outcome(predictions.frames[key])
        colors = legend(outcome)
        if isinstance(outcome, ClassOutcome):
            for ids in outcome.truth, outcome.predicted:
                classes.update(np.flatnonzero(np.bincount(ids.ravel())).tolist())
        frames.append({"key": key, "panels": panels(outcome, _PANEL_WIDTH)})
    keys = zip(result.taxonomy.names, result.taxonomy.colors, strict=True) if classes else ()
    class_colors = [key for class_id, key in enumerate(keys) if class_id in classes]
    return {"frames": frames, "colors": colors, "class_colors": class_colors}


def _confusion_rows(scores: Scores) -> tuple[list[str], dict[str, list[float]]]:
    """Return the predicted classes that occur, and each true class's share of them in percent."""
    matrix, names = scores.matrix, [*scores.taxonomy.names, "no class"]
    true = np.flatnonzero(matrix.sum(axis=1))
    columns = np.union1d(true, np.flatnonzero(matrix.sum(axis=0)))
    shares = 100 * matrix[true][:, columns] / matrix[true].sum(axis=1, keepdims=True)
    rows = {names[row]: values for row, values in zip(true, shares.tolist(), strict=True)}
    return [names[column] for column in columns], rows


def _curve_points(precision: Floats) -> str:
    """Format the precision at the recalls 0 to 100% as the points of a chart of 100 by 100."""
    return " ".join(f"{recall},{100 - 100 * value:.1f}" for recall, value in enumerate(precision))
