"""The supply of pictures to the server: from the thumbnail cache, or from worker processes."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Future
from contextlib import ExitStack
from typing import TYPE_CHECKING

from devkit.core.dataset import Dataset
from devkit.core.sample import Sample
from devkit.errors import Error, if_present
from devkit.workers import process_pool, worker_count
from tasnir_a2d2.browser.layers import PREDICTED, Painter, Picture
from tasnir_a2d2.browser.thumbnails import ThumbnailCache

if TYPE_CHECKING:
    from tasnir_a2d2.browser.scores import FrameScores

_REVISION = 1  # raise it when thumbnails are drawn differently
_THUMBNAIL_SIDE = 384
_MAX_WORKERS = 6  # a browser sends six requests at a time
_FRAMES_PER_WORKER = 24
_IDLE_S = 0.4


class Pictures:
    """The pictures of a dataset's frames. Processes draw them, as the PNG decoder holds the GIL."""

    def __init__(self, dataset: Dataset, scores: "FrameScores | None", workers: int | None) -> None:
        self._painter, self._cache = Painter(dataset, scores), ThumbnailCache()
        self._own_layers = PREDICTED if scores and scores.is_in_memory else frozenset()
        """The layers that only this process can draw."""
        self._workers = worker_count(workers, _MAX_WORKERS, len(dataset) // _FRAMES_PER_WORKER)
        self._pools, self._lock = ExitStack(), threading.Lock()
        self._drawn_at = 0.0
        self._submit = self._start() if self._workers > 1 else None

    def draw(self, picture: Picture) -> bytes:
        """Return the image file of a picture, or raise the `Error` that drawing it gave."""
        self._drawn_at = time.monotonic()
        if (submit := self._submit) is None or picture.layers & self._own_layers:
            return self._painter(picture)
        try:
            return submit(picture).result()
        except BrokenExecutor as error:
            with self._lock:
                if self._submit is submit:
                    self._submit = self._start()
            raise Error("A process died while this frame was drawn. Reload the page.") from error

    def thumbnail(self, sample: Sample, stamp: str, layers: frozenset[str]) -> bytes:
        """Return a thumbnail as a JPEG file. `stamp` describes the state of the frame's files."""
        picture = Picture(sample.row, _THUMBNAIL_SIDE, layers)
        if layers & PREDICTED:  # the stamp does not cover the predictions
            return self.draw(picture)
        identity = [_REVISION, sample.roots, sample.key, stamp, sample.view, sorted(layers)]
        if sample.view.undistort or {"lidar", "boxes"}.intersection(sample.modalities):
            identity.append(if_present(lambda: _lens(sample)))
        if "label" in sample.modalities:
            identity.append(sample.taxonomy.colors)
        return self._cache.get(identity, lambda: self.draw(picture))

    def wait_until_idle(self, since: float) -> None:
        """Wait for a pause in the drawing after a time of `time.monotonic`."""
        while (rest := max(self._drawn_at, since) + _IDLE_S - time.monotonic()) > 0:
            time.sleep(rest)

    def close(self) -> None:
        """Stop the worker processes."""
        with self._lock:
            self._submit = None
            self._pools.close()

    def _start(self) -> Callable[[Picture | None], Future[bytes]]:
        self._pools.close()
        submit = self._pools.enter_context(process_pool(self._painter, self._workers))
        submit(None)  # the workers start now, while the browser opens
        return submit


def _lens(sample: Sample) -> tuple[object, ...]:
    camera = sample.as_stored().camera
    return camera.model, camera.matrix.tolist(), camera.distortion.tolist()
