"""A PyTorch dataset of clips from drives, for end-to-end driving, video and depth models."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from numbers import Integral, Real

import cv2
import numpy as np
import torch

from baselines.frame_cache import FrameCache
from baselines.torch_dataset import Item, bus_tensor, normalised, signal_names
from devkit.arrays import Array, Floats, Floats32, Ints, UInt8s
from devkit.core.dataset import Dataset, Names, as_dataset, listed
from devkit.core.drive import Drive
from devkit.drive.clips import find_clips
from devkit.drive.times import as_horizons
from devkit.errors import MissingError, RequestError, if_present
from devkit.formats.images import as_8_bits
from devkit.reporting import warn

_GREYS = np.arange(256, dtype=np.uint8).repeat(3).reshape(1, 256, 3)
_NORMALISED_LEVELS = normalised(_GREYS).contiguous().numpy()  # (3, 1, 256)


@dataclass(frozen=True)
class _DriveClips:
    """The N clips of one drive, with T frames of C cameras each."""

    drive: Drive
    rows: Ints
    """(N, T, C) the frames' rows in the catalog."""
    times: Ints
    """(N, T, C) their times in microseconds."""


class ClipDataset(torch.utils.data.Dataset[Item]):
    """A PyTorch dataset whose items are T evenly spaced frames of C cameras of a drive.

    The last frame is the present. No clip spans a dropped frame, a frame that was not selected, or
    a gap in the signals and poses that it gives. All items have the same shapes, so a `DataLoader`
    needs no `collate_fn`. An item is a dict with these entries:

    - `key`: the key of the first camera's last frame.
    - `images`: (T, C, 3, H, W) float32, normalised as in `TorchDataset`.
    - `timestamps_us`: (T, C) int64.
    - `bus`: a dict with (T,) values for each signal, at the first camera's times.
    - `poses`: (T, 4, 4) transforms from the vehicle frame at these times into the present one.
    - `future`: (F, 3) x and y in metres and yaw in radians at each horizon, in the present vehicle
      frame.
    - `intrinsics` (C, 3, 3) and `vehicle_from_optical` (C, 4, 4), if there is a calibration.
    - `depth`: (T, C, H, W) metres along the optical axis, with 0 for no lidar point.

    Args:
        data: A dataset with one or more drives, or one drive, in the view that the images should
            have. A drive may have other poses, from `with_poses`.
        cameras: One camera, or several in the order that the items should have.
        frames: The number T of frames of each camera.
        rate: The frames per second. It must divide the cameras' rate, which is 30 in A2D2.
        stride: Keep every n-th clip. With 1, a clip starts at every frame.
        bus: The names of the signals. True gives the steering, speed, yaw rate and pedals.
        poses: Add `poses`.
        horizons: The seconds ahead for `future`, which is absent without any.
        depth: Add `depth`.
        normalize: False leaves the images as uint8, which is a quarter of the bytes.
        cache_gb: The most temporary disk space for decoded frames, which all workers share. If the
            frames fit, each is decoded once in all epochs. If not, each is decoded once in an
            epoch that is not shuffled.

    Raises:
        RequestError: An argument is invalid, or the cameras' images differ in size.
        MissingError: There is no drive or no clip, or a drive lacks the bus signals that are
            needed.
    """

    def __init__(
        self,
        data: Dataset | Drive,
        cameras: Names = "front_center",
        *,
        frames: int = 4,
        rate: float = 10,
        stride: int = 1,
        bus: bool | Names = True,
        poses: bool = True,
        horizons: Iterable[float] = (),
        depth: bool = False,
        normalize: bool = True,
        cache_gb: float = 4,
    ) -> None:
        _check_numbers(frames, stride, rate, cache_gb)
        self.dataset = data.dataset if isinstance(data, Drive) else as_dataset(data)
        self.cameras, self.signals = listed(cameras), signal_names(bus)
        self.horizons = as_horizons(horizons)
        self.poses, self.depth, self.normalize = poses, depth, normalize
        found = [self._clips_of(drive, frames, rate) for drive in self._drives(data)]
        self._parts = [_DriveClips(p.drive, p.rows[::stride], p.times[::stride]) for p in found]
        self._starts = np.cumsum([0, *(len(part.rows) for part in self._parts)])
        self._report_drives_without_clips(frames, rate)
        # The cache numbers the frames in order of time, so that those of a clip lie together.
        rows = np.concatenate([part.rows.ravel() for part in self._parts])
        times = np.concatenate([part.times.ravel() for part in self._parts])
        self._rows, first = np.unique(rows, return_index=True)
        self._numbers = times[first].argsort().argsort()
        self._describe_cameras(rows[: len(self.cameras)])
        self._cache = FrameCache(self._size[0] * self._size[1] * (3 + 4 * depth), cache_gb * 1e9)
        if cache_gb and self._cache.slots < len(self._rows):
            warn(
                f"The cache holds {self._cache.slots:,} of the {len(self._rows):,} frames, so "
                "shuffled clips decode frames again. Resize the frames, or raise cache_gb."
            )

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, index: int) -> Item:
        part, place = self._locate(index)
        rows, times = part.rows[place], part.times[place]
        return {
            "key": self.dataset.with_rows(rows[-1])[0].key,
            **self._pixel_fields(rows),
            "timestamps_us": torch.tensor(times),
            **self._motion_fields(part.drive, times[:, 0]),
            **{name: _tensor(matrices) for name, matrices in self._calibration.items()},
        }

    def samples(self, index: int) -> Dataset:
        """Get the frames of one clip, without reading them.

        Args:
            index: The clip's position.

        Returns:
            Its T times C frames, in order of time and then of `cameras`.
        """
        part, place = self._locate(index)
        return self.dataset.with_rows(part.rows[place].flatten())

    def _locate(self, index: int) -> tuple[_DriveClips, int]:
        position = range(len(self))[index]
        number = int(self._starts.searchsorted(position, "right")) - 1
        return self._parts[number], position - int(self._starts[number])

    def _drives(self, data: Dataset | Drive) -> list[Drive]:
        if not self.cameras:
            raise RequestError("A clip needs at least one camera.")
        if not self.dataset.drives:
            raise MissingError("Clips need a drive. These frames are not a continuous recording.")
        usable = self.dataset.select(camera=self.cameras, has=["image", *["lidar"] * self.depth])
        given = data.given_poses if isinstance(data, Drive) else None
        return [Drive(usable.select(scene=scene), given) for scene in usable.drives]

    def _clips_of(self, drive: Drive, frames: int, rate: float) -> _DriveClips:
        timed = [drive.frames(c) if c in drive.cameras else drive.dataset[:0] for c in self.cameras]
        times = [camera.readable_timestamps_us() for camera in timed]
        usable = np.ones(len(times[0]), bool)
        for name in self.signals:
            usable &= np.isfinite(drive.bus[name].at(times[0]))
        clips = find_clips(times, frames, rate, usable)
        if self.poses or self.horizons:
            start, present = times[0][clips[:, [0, -1], 0].T]
            end = present + round(max(self.horizons, default=0) * 1e6)
            known = drive.relative_poses(start if self.poses else present, to=end)
            clips = clips[np.isfinite(known[:, 0, 0])]
        cameras = range(len(timed))
        rows = np.stack([timed[c].rows[clips[..., c]] for c in cameras], -1)
        return _DriveClips(drive, rows, np.stack([times[c][clips[..., c]] for c in cameras], -1))

    def _report_drives_without_clips(self, frames: int, rate: float) -> None:
        having = {part.drive.scene for part in self._parts if len(part.rows)}
        if empty := [scene for scene in self.dataset.drives if scene not in having]:
            ahead = f" and {max(self.horizons):g} s of future" if self.horizons else ""
            message = (
                f"There is no clip of {frames} frames at {rate:g} Hz{ahead} without a gap in "
                f"{', '.join(empty)}. `a2d2 check` shows which files are missing."
            )
            if not having:
                raise MissingError(message)
            warn(message)

    def _describe_cameras(self, rows: Ints) -> None:
        """Take the size and the calibration from one frame of each camera."""
        samples = self.dataset.with_rows(rows)
        if len(sizes := {sample.size for sample in samples}) > 1:
            raise RequestError(f"The images have the sizes {sorted(sizes)}: use ds.resized(...).")
        self._size = sizes.pop()
        self._calibration: dict[str, Floats] = {}
        if cameras := if_present(lambda: [sample.camera for sample in samples]):
            into_vehicle = partial(samples.rig.transform, target="vehicle")
            mounts = [into_vehicle(source=f"optical/{camera.name}").matrix for camera in cameras]
            self._calibration["intrinsics"] = np.stack([camera.matrix for camera in cameras])
            self._calibration["vehicle_from_optical"] = np.stack(mounts)

    def _pixel_fields(self, rows: Ints) -> Item:
        width, height = self._size
        images = np.empty(
            (*rows.shape, 3, height, width), np.float32 if self.normalize else np.uint8
        )
        scratch = np.empty((3, height, width), np.uint8)
        depths = np.empty((*rows.shape, height, width), np.float32) if self.depth else None
        numbers = self._numbers[self._rows.searchsorted(rows)]
        for place in np.ndindex(rows.shape):
            planes = scratch if self.normalize else images[place]
            arrays: list[Array] = [planes, *([] if depths is None else [depths[place]])]
            decode = partial(self._decode, int(rows[place]), *arrays)
            self._cache.fill(int(numbers[place]), arrays, decode)
            for channel in range(3) if self.normalize else ():
                cv2.LUT(planes[channel], _NORMALISED_LEVELS[channel], images[place][channel])
        fields = {"images": torch.from_numpy(images)}
        return fields if depths is None else {**fields, "depth": torch.from_numpy(depths)}

    def _decode(self, row: int, planes: UInt8s, depth: Floats32 | None = None) -> None:
        sample = self.dataset.with_rows(np.array([row]))[0]
        image = as_8_bits(sample.image())
        if image.shape[:2] != planes.shape[1:]:
            raise RequestError(f"{sample.key} has another size than {self._size}: use ds.resized.")
        cv2.mixChannels([image], list(planes), [0, 0, 1, 1, 2, 2])
        if depth is not None:
            depth[:] = sample.depth()

    def _motion_fields(self, drive: Drive, times: Ints) -> Item:
        fields: Item = {}
        if self.signals:
            fields["bus"] = {n: bus_tensor(n, drive.bus[n].at(times)) for n in self.signals}
        if self.poses:
            fields["poses"] = _tensor(drive.relative_poses(times, to=times[-1]))
        if self.horizons:
            fields["future"] = _tensor(drive.future_path(times[-1], self.horizons))
        return fields


def _check_numbers(frames: int, stride: int, rate: float, cache_gb: float) -> None:
    for name, count in ("frames", frames), ("stride", stride):
        if not (isinstance(count, Integral) and 1 <= count <= 100_000):
            raise RequestError(f"{name} is a whole number from 1 to 100,000, not {count!r}.")
    if not (isinstance(rate, Real) and 0.001 <= rate <= 1000):
        raise RequestError(f"rate is in frames per second, from 0.001 to 1,000, not {rate!r}.")
    if not (isinstance(cache_gb, Real) and cache_gb >= 0):
        raise RequestError(f"cache_gb is a number of gigabytes, 0 or more, not {cache_gb!r}.")


def _tensor(values: Floats) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.float32)
