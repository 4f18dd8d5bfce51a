"""Limits on input, far above real data, so that a damaged file cannot exhaust memory."""

from devkit.errors import DataError

MAX_PIXELS = 64_000_000  # A2D2: 2.3 million
MAX_SIDE = 32_000  # OpenCV's remap tables are 16-bit
MAX_POINTS = 5_000_000  # A2D2: under 100,000 a file
MAX_FILE_BYTES = 512 << 20  # an A2D2 image: 3 MB
MAX_JSON_BYTES = 16 << 20  # the calibration: 11 kB
MAX_BUS_BYTES = 2 << 30  # a drive: up to 185 MB


def require_within(file: object, count: int, limit: int, unit: str) -> None:
    if count > limit:
        raise DataError(file, f"holds {count:,} {unit}; the limit is {limit:,}")
