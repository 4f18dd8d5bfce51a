"""The report of `benchmark`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from baselines.benchmark.score import RunBenchmark
from baselines.postprocess.nir_fusion import INDEX_RANGES, PAPER_BINS, class_histograms
from baselines.postprocess.pipeline import ROW_DESCRIPTIONS
from baselines.selection import training_frames_note
from devkit.arrays import UInt8s
from devkit.core.taxonomy import IGNORE
from tasnir_a2d2.draw.overlays import by_vegetation
from tasnir_a2d2.draw.report.page import render

_WRONG = 255, 59, 48


def report_page(benchmarks: Sequence[RunBenchmark], comparison: Sequence[dict[str, Any]]) -> str:
    """Render the HTML of `report.html`, with a section for each checkpoint."""
    return render(
        "benchmark.html",
        benchmarks=benchmarks,
        comparison=comparison,
        PAPER_BINS=PAPER_BINS,
        INDEX_RANGES=INDEX_RANGES,
        ROW_DESCRIPTIONS=ROW_DESCRIPTIONS,
        by_vegetation=by_vegetation,
        errors=_errors,
        histograms=class_histograms,
        training_frames_note=training_frames_note,
    )


def _errors(image: UInt8s, label: UInt8s, predicted: UInt8s) -> UInt8s:
    """Draw the wrongly predicted pixels in red, on a darkened copy of the image."""
    wrong = (predicted != label) & (label != IGNORE)
    return np.where(wrong[..., None], np.array(_WRONG, np.uint8), image // 2)
