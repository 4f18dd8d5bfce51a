"""Writing a drive's frames, whose lidar files overlap in time and in view."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from devkit.arrays import Array, Floats
from tasnir_a2d2.synthetic.frames import TrueFrame
from tasnir_a2d2.synthetic.lidar import Returns, Scanner, in_view, merged, selected
from tasnir_a2d2.synthetic.output import Output, json_bytes, npz_bytes, png_bytes
from tasnir_a2d2.synthetic.render import in_threads, render
from tasnir_a2d2.synthetic.returns import return_records
from tasnir_a2d2.synthetic.rig import view

ROOT = "camera_lidar"
CLOCK_LAG_US = 37_000_000
_BEFORE_US, _AFTER_US = 124_000, 77_000  # a lidar file's span around its image
_CHUNK_US = 50_000


@dataclass(frozen=True)
class Recorder:
    output: Output
    scanner: Scanner
    rays: Mapping[str, Floats]
    compress: bool

    def record(self, frames: list[TrueFrame]) -> Iterator[bytes]:
        """Write the frames, and yield their true returns. Only a sliding window is in memory."""
        window: dict[int, Returns] = {}
        batches: dict[int, list[TrueFrame]] = {}
        for frame in frames:
            batches.setdefault(_chunks(frame).start // 2, []).append(frame)
        for batch in batches.values():
            needed = range(_chunks(batch[0]).start, _chunks(batch[-1]).stop)
            for chunk in sorted(window.keys() - needed):
                yield self._records(window.pop(chunk))
            missing = [chunk for chunk in needed if chunk not in window]
            window.update(zip(missing, in_threads(self._scan, missing), strict=True))
            in_threads(partial(self._write_frame, window), batch)
        yield from map(self._records, window.values())

    def _scan(self, chunk: int) -> Returns:
        returns = self.scanner.scan(chunk * _CHUNK_US, (chunk + 1) * _CHUNK_US)
        return returns | {"written": np.zeros_like(returns["valid"])}

    def _records(self, returns: Returns) -> bytes:
        kept = np.flatnonzero(returns["valid"] & returns["written"])
        return return_records(self.scanner, selected(returns, kept))

    def _write_frame(self, window: Mapping[int, Returns], frame: TrueFrame) -> None:
        pose = self.scanner.motion.world_from_vehicle(frame.timestamp_us)
        fields = merged([self._fields(window[chunk], frame, pose) for chunk in _chunks(frame)])
        arrays = {"pcloud_points": np.ascontiguousarray(fields.pop("points").T)}
        arrays |= {f"pcloud_attr.{name}": values for name, values in fields.items()}
        self.output.write(
            frame.path(ROOT, "lidar", ".npz"), npz_bytes(arrays, compress=self.compress)
        )
        if frame.has_json:
            self.output.write(frame.path(ROOT, "camera", ".json"), self._camera_json(frame))
        if frame.camera in self.rays:
            mount = self.scanner.true_rig.cameras[frame.camera].vehicle_from_camera
            image, _ = render(
                self.scanner.scene, pose @ mount, self.rays[frame.camera], antialias=False
            )
            self.output.write(frame.path(ROOT, "camera", ".png"), png_bytes(image))

    def _fields(self, returns: Returns, frame: TrueFrame, pose: Floats) -> dict[str, Array]:
        camera = self.scanner.written_rig.cameras[frame.camera]
        kept, fields = in_view(returns, camera, pose, _span(frame), frame.lidar_ids)
        returns["written"][kept] = True
        return fields | {
            "timestamp": fields["timestamp"] - CLOCK_LAG_US,
            "rectime": fields["timestamp"],
            "valid": returns["valid"][kept],
            "boundary": np.zeros(len(kept), np.int64),
        }

    def _camera_json(self, frame: TrueFrame) -> bytes:
        extra = {
            "image_zoom": 1.0,
            "image_png": frame.name("camera", ".png"),
            "pcld_npz": frame.name("lidar", ".npz"),
            "pcld_view": view(self.scanner.written_rig.cameras[frame.camera].vehicle_from_camera),
        }
        return json_bytes(frame.as_json() | extra)


def _span(frame: TrueFrame) -> tuple[int, int]:
    return frame.timestamp_us - _BEFORE_US, frame.timestamp_us + _AFTER_US


def _chunks(frame: TrueFrame) -> range:
    first, end = _span(frame)
    return range(first // _CHUNK_US, end // _CHUNK_US + 1)
