"""Predictions as the page needs them: a score for each frame, and pictures of its errors."""

import copy
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, Self

import cv2
import numpy as np

from devkit.arrays import Bools, Floats, UInt8s
from devkit.core.sample import Sample
from devkit.core.taxonomy import Color
from devkit.errors import Error
from devkit.workers import FRAMES_PER_TASK, map_tasks
from tasnir_a2d2.draw import predictions as drawing
from tasnir_a2d2.scoring.predictions import Predictions

_TRIES_FOR_LEGEND = 20
_one_call_at_a_time = threading.Lock()  # a user's function need not be safe in threads


class FrameScores:
    """One set of predictions, for the frames that have one.

    Attributes:
        figure: The figure by which frames are ranked.
        has_masks: Whether the predictions are class ids for each pixel.
        is_in_memory: Whether only this process can get the predictions.
    """

    def __init__(self, predictions: Predictions) -> None:
        self._predictions = predictions
        self.figure = predictions.task.frame_figure
        self.has_masks = predictions.task.name == "masks"
        self.is_in_memory = predictions.value_of is not None
        if value_of := predictions.value_of:
            self._predictions = replace(predictions, value_of=partial(_locked, value_of))

    @property
    def note(self) -> str:
        """A sentence that says what the scores are."""
        name, task = self._predictions.name, self._predictions.task.name
        return (
            f"The page shows the frames that have ground truth and a prediction in {name}. The "
            f"task is {task}, and the column score holds each frame's {self.figure.title}."
        )

    @property
    def legend(self) -> list[tuple[str, Color]]:
        """The names and colours of the error layer."""
        for sample in self._predictions.frames[:_TRIES_FOR_LEGEND]:
            with suppress(Error):  # the frame's tile shows the error
                return drawing.legend(self._predictions.outcome(sample))
        return []

    def for_workers(self) -> Self:
        """Return a copy that can be pickled, since it lacks any predictions in memory."""
        result = copy.copy(self)
        result._predictions = replace(self._predictions, value_of=None)
        return result

    def of(self, sample: Sample) -> float | None:
        """Score one frame. It gives None if the frame has nothing to score."""
        return self._predictions.frame_score(sample)

    def of_all(
        self, workers: int | None, progress: Callable[[int, int], None]
    ) -> tuple[Floats, Bools]:
        """Return the (N,) scores with NaN where there is none, and the mask of damaged frames."""
        count = len(self._predictions.frames)
        results: dict[int, tuple[float | None, bool]] = {}
        work, firsts = partial(_score_some, self._predictions), range(0, count, FRAMES_PER_TASK)
        for some in map_tasks(work, firsts, 1 if self.is_in_memory else workers):
            results |= some
            progress(len(results), count)
        scores, damaged = zip(*map(results.__getitem__, range(count)), strict=True)
        return np.array(scores, np.float64), np.array(damaged)

    def mask(self, sample: Sample) -> UInt8s:
        """Return the predicted (H, W) class ids of a frame, in the pixels of a resized sample."""
        ids = self._predictions.of(self._predictions.frames[sample.key])
        return np.asarray(cv2.resize(ids, sample.size, interpolation=cv2.INTER_NEAREST_EXACT), "u1")

    def with_errors(self, image: UInt8s, sample: Sample) -> UInt8s:
        """Draw a frame's errors on a copy of its image, which may be resized."""
        return drawing.with_errors(image, self._predictions.outcome(sample))

    def from_above(self, sample: Sample, size: tuple[int, int]) -> UInt8s | None:
        """Draw a frame's errors from above, or return None for a task in the image alone."""
        return drawing.errors_from_above(self._predictions.outcome(sample), size)


def _locked(value_of: Callable[[Sample], Any], sample: Sample) -> Any:
    with _one_call_at_a_time:
        return value_of(sample)


def _score_some(predictions: Predictions, first: int) -> dict[int, tuple[float | None, bool]]:
    """Return the score of a few frames, and whether each is damaged, by their position."""
    results: dict[int, tuple[float | None, bool]] = {}
    for position, sample in enumerate(predictions.frames[first : first + FRAMES_PER_TASK], first):
        try:
            results[position] = predictions.frame_score(sample), False
        except Error:
            results[position] = None, True
    return results
