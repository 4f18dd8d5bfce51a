"""A model that was not trained here, given as a folder of logits or as a Python function."""

import hashlib
from collections.abc import Callable
from io import BytesIO
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from baselines.postprocess.frame import LogitFrame
from baselines.prediction_files import PredictionFolder
from devkit.arrays import Floats32
from devkit.core.dataset import Dataset, require_frames
from devkit.core.sample import Sample
from devkit.errors import DataError, RequestError, reading

LogitFunction = Callable[[Sample], Any]
"""A model, as a function from a sample to its (K, H, W) logits."""
LogitSource = str | PathLike[str] | LogitFunction


class LogitFolder:
    """The files `KEY.npy` of some frames. A missing file is an error before any work is done.

    Attributes:
        name: The folder's path.
        digest: A text that changes when the files do.
    """

    def __init__(self, folder: str | PathLike[str], frames: Dataset, classes: int) -> None:
        found = PredictionFolder(Path(folder))
        self._files, self._classes = found.matched(frames, ".npy", "logits file"), classes
        self.name = str(found.root)
        self.digest = _digest(repr([file.state() for file in self._files.values()]).encode())

    def logits(self, sample: Sample) -> Floats32:
        """Read the (K, H, W) logits of one of the frames, or raise `DataError`."""
        with reading(file := self._files[sample.key], "an array that numpy.save wrote"):
            values = np.lib.format.read_array(BytesIO(file.read()), allow_pickle=False)
        try:
            return LogitFrame.of(sample, values, self._classes).logits
        except RequestError as error:
            raise DataError(file, str(error).removesuffix(".")) from None


class LogitCallable:
    """A user's function. It is told from other models by its prediction for the first frame.

    Attributes:
        name: The function's name.
        digest: A text that differs between models.
    """

    def __init__(self, function: LogitFunction, frames: Dataset, classes: int) -> None:
        self._function, self._classes = function, classes
        self.name = getattr(function, "__qualname__", type(function).__name__)
        self._ready: dict[str, Floats32] = {}
        first = require_frames(frames)[0]
        self._ready[first.key] = logits = self.logits(first).copy()
        self.digest = _digest(logits.argmax(0).tobytes())

    def logits(self, sample: Sample) -> Floats32:
        """Compute the (K, H, W) logits of a frame, or raise `RequestError` if they are unfit."""
        if sample.key in self._ready:
            return self._ready.pop(sample.key)
        return LogitFrame.of(sample, self._function(sample), self._classes).logits


ExternalModel = LogitFolder | LogitCallable


def external_model(source: LogitSource, frames: Dataset, classes: int) -> ExternalModel:
    """Open the `logits` argument of a command, for these frames and this number of classes."""
    if callable(source):
        return LogitCallable(source, frames, classes)
    if not isinstance(source, str | PathLike):
        raise RequestError(f"logits must be a folder or a function, not {type(source).__name__}.")
    return LogitFolder(source, frames, classes)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
