"""Decoding of the next frames in threads, so that a GPU does not wait for them.

The stages and the overlays need whole samples, which threads can share. Training and `evaluate`
need only arrays, so they use the loader processes of `hardware.read_ahead`.
"""

from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Self

from baselines.inference.predictor import Run
from devkit.core.dataset import Dataset
from devkit.core.sample import Sample
from devkit.errors import Error

_FRAMES_AHEAD = 4


class ReadAhead:
    """A reader of one dataset's frames in their order, which keeps `depth` more of them ready."""

    def __init__(self, modalities: tuple[str, ...], depth: int) -> None:
        self._modalities, self._depth = modalities, depth
        self._threads = ThreadPoolExecutor(max(depth, 1))  # they end when the reader is dropped
        self._pending: dict[int, Future[Sample]] = {}

    @classmethod
    def for_model(cls, model: object, modalities: tuple[str, ...]) -> Self:
        """Make a reader that reads ahead only for a GPU. On a CPU the network needs every core."""
        if not isinstance(model, Run):  # a user's function may change the arrays that it reads
            return cls((), 0)
        return cls(modalities, _FRAMES_AHEAD * (str(model.device) != "cpu"))

    def sample(self, dataset: Dataset, position: int) -> Sample:
        """Return a frame that keeps its decoded images, and start on those after it."""
        if not self._modalities:
            return dataset[position]
        ready = self._pending.pop(position, None)
        self._pending = {
            at: self._pending.get(at) or self._threads.submit(self._decoded, dataset[at])
            for at in range(len(dataset))[position + 1 : position + 1 + self._depth]
        }
        return ready.result() if ready else dataset[position].cached()

    def _decoded(self, sample: Sample) -> Sample:
        sample = sample.cached()
        for modality in set(self._modalities).intersection(sample.modalities):
            with suppress(Error):  # it is raised again when the frame's turn comes
                getattr(sample, modality)()
        return sample
