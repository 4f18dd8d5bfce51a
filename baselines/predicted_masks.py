"""Moved."""

from baselines.prediction_files import CLASSES_FILE, MASKS_FOLDER, SPLIT_FILE  # noqa: F401
