"""The report of `benchmark`."""

from collections.abc import Sequence
from typing import Any

from baselines.benchmark.score import RunBenchmark
from baselines.postprocess.nir_fusion import INDEX_RANGES, PAPER_BINS, class_histograms
from baselines.selection import training_frames_note
from tasnir_a2d2.draw.report.page import render


def report_page(benchmarks: Sequence[RunBenchmark], comparison: Sequence[dict[str, Any]]) -> str:
    """Render the HTML of `report.html`, with a section for each checkpoint."""
    return render(
        "benchmark.html",
        benchmarks=benchmarks,
        comparison=comparison,
        PAPER_BINS=PAPER_BINS,
        INDEX_RANGES=INDEX_RANGES,
        histograms=class_histograms,
        training_frames_note=training_frames_note,
    )
