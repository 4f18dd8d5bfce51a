"""The search for clips, which are evenly spaced frames of several cameras without a gap."""

from collections.abc import Sequence

import numpy as np

from devkit.arrays import Bools, Ints
from devkit.drive.times import nearest
from devkit.errors import RequestError

_JITTER = 0.25  # the share of the period by which the time between two frames may vary
_RATE_TOLERANCE = 0.02
_LARGEST_OFFSET = 0.6  # in periods; a camera that runs has a frame within half of one


def frame_period_us(times: Ints) -> float:
    """Measure the usual time between two or more ascending times, of which many may be missing."""
    steps = np.diff(times)
    steps = steps[steps > 0] if steps.any() else steps + 1
    short = np.quantile(steps, 0.1, method="lower")
    return float(np.median(steps[steps <= short * (1 + _JITTER)]))


def find_clips(
    times: Sequence[Ints], frames: int, rate: float, usable: Bools | None = None
) -> Ints:
    """Find every clip in the times of a drive's cameras.

    A clip takes every n-th frame of each camera. No frame may be missing from its start to its
    end, not even one that it steps over.

    Args:
        times: For each of C cameras, its ascending image times in microseconds. The other cameras
            are matched to the first one.
        frames: The number T of frames that a clip has of each camera.
        rate: The clip's frames per second.
        usable: A mask of the first camera's frames that a clip may span. The default is all.

    Returns:
        (N, T, C) indices into each camera's times, in order of time.

    Raises:
        RequestError: A camera's frame rate is not a whole multiple of `rate`.
    """
    if min(map(len, times)) < 2:
        return np.empty((0, frames, len(times)), np.int64)
    whole, columns = np.ones(len(times[0]), bool), []
    for camera, own in enumerate(times):
        period = frame_period_us(own)
        step = _step(period, rate) if frames > 1 else 1
        span, first = step * (frames - 1), nearest(own, times[0])
        last = np.minimum(first + span, len(own) - 1)
        gaps = np.cumsum(abs(np.diff(own, prepend=own[0]) - period) > _JITTER * period)
        whole &= (last - first == span) & (gaps[first] == gaps[last])
        whole &= abs(own[first] - times[0]) <= _LARGEST_OFFSET * period
        if camera == 0 and usable is not None:
            unusable = np.cumsum(~usable)
            whole &= usable[first] & (unusable[first] == unusable[last])
        columns.append((first, step))
    return np.stack([first[whole, None] + step * np.arange(frames) for first, step in columns], -1)


def _step(period_us: float, rate: float) -> int:
    """Return the n for which every n-th frame gives the rate."""
    recorded = 1e6 / period_us
    step = max(1, round(recorded / rate))
    if abs(recorded / step / rate - 1) > _RATE_TOLERANCE:
        steps = range(max(1, step - 1), step + 2)
        raise RequestError(
            f"Frames at {recorded:.3g} Hz give no evenly spaced clips at {rate:g} Hz. The nearest "
            f"rates that they give are {', '.join(f'{recorded / n:.3g}' for n in steps)}."
        )
    return step
