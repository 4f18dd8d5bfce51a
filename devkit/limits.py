"""Limits on input, far above real data, so that a damaged file cannot exhaust memory."""

from devkit.errors import DataError

MAX_PIXELS = 64_000_000  # A2D2: 2.3 million
MAX_SIDE = 32_000  # OpenCV's remap tables are 16-bit
MAX_POINTS = 5_000_000  # A2D2: under 100,000 a file
MAX_FILE_BYTES = 512 << 20  # an A2D2 image: 3 MB
MAX_JSON_BYTES = 16 << 20  # the calibration: 11 kB
MAX_BUS_BYTES = 2 << 30  # a drive: up to 185 MB
MAX_SETTINGS_BYTES = 1 << 20  # a taxonomy, recipe, class list or dataset.toml: 3 kB
MAX_SPLIT_BYTES = 32 << 20  # the keys of all of A2D2's frames: 18 MB
MAX_TRAJECTORY_BYTES = 128 << 20  # an hour at 200 Hz: 80 MB
MAX_WEIGHTS_BYTES = 2 << 30  # ResNet-101: 180 MB


def require_within(file: object, count: int, limit: int, unit: str) -> None:
    if count > limit:
        raise DataError(file, f"holds {count:,} {unit}; the limit is {limit:,}")
