"""How far the returns of a lidar file lie from its image, in time."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from devkit.drive.lidar_files import read_clouds
from devkit.drive.timeline import Timeline
from devkit.errors import DataError
from devkit.source import Source

_USUAL_BEFORE_US, _USUAL_AFTER_US = 124_000, 77_000
_MARGIN_US, _LONGEST_US = 30_000, 1_000_000
_MEASURED_FILES = 6


@dataclass(frozen=True)
class Span:
    before_us: int
    after_us: int

    @classmethod
    def measured(cls, source: Source, files: Timeline, start_us: int, end_us: int) -> Self:
        """A2D2's usual span, or more if the first files that are needed anyway show more."""
        near = files.between(start_us - _LONGEST_US, end_us + _LONGEST_US)
        near = near[np.argsort(np.abs(near.times - start_us), kind="stable")[:_MEASURED_FILES]]
        before, after = _USUAL_BEFORE_US, _USUAL_AFTER_US
        rows, mistimed = near.rows.tolist(), []
        for row, cloud, time in zip(rows, read_clouds(source, rows), near.times, strict=True):
            offsets = cloud.timestamp_us - time
            plausible = np.abs(offsets) < _LONGEST_US
            if len(cloud) and not plausible.any():
                mistimed.append((source.catalog.key(row), np.median(offsets) / 1e6))
            before = -int(offsets.min(initial=-before, where=plausible))
            after = int(offsets.max(initial=after, where=plausible))
        if 2 * len(mistimed) > len(rows):  # the sweep would come out empty, or nearly so
            key, seconds = mistimed[0]
            raise DataError(
                f"The lidar file of {key}",
                f"its times are {seconds:+,.1f} s from the image's. They must be the original "
                "microseconds on the cameras' clock ('rectime' in a drive)",
            )
        return cls(before + _MARGIN_US, after + _MARGIN_US)

    def files_with(self, files: Timeline, start_us: int, end_us: int) -> Timeline:
        """Those that may have returns from the start up to the end."""
        return files.between(start_us - self.after_us, end_us + self.before_us)
