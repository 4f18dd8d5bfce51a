"""The errors of a depth map at the lidar's returns, as monodepth2 and KITTI define them."""

import numpy as np

from devkit.arrays import Floats
from devkit.metrics.ranges import MAX_RANGE_M, RANGE_COUNT, range_index

MIN_DEPTH_M = 1
FIGURES = "abs_rel", "sq_rel", "rmse", "rmse_log", "silog", "delta1", "delta2", "delta3"


def as_scored(truth: Floats, predicted: Floats, *, median_scaling: bool = False) -> Floats:
    """Scale the (N,) predictions if that is asked for, and clip them to the scored depths."""
    if median_scaling and len(truth) and 0 < (median := np.median(predicted)) < np.inf:
        predicted = predicted * (np.median(truth) / median)
    return predicted.clip(MIN_DEPTH_M, MAX_RANGE_M)


def depth_errors(truth: Floats, predicted: Floats) -> Floats:
    """Compute the errors of one frame.

    Args:
        truth: The (N,) true depths, in metres.
        predicted: The (N,) depths of `as_scored`.

    Returns:
        One row for all returns and one for each range, with the `FIGURES` and then the number of
        returns. The figures of a row without returns are NaN.
    """
    difference, log_ratio = predicted - truth, np.log(predicted / truth)
    ratio, squared = np.maximum(predicted / truth, truth / predicted), difference * difference
    terms = [np.abs(difference) / truth, squared / truth, squared, log_ratio**2, log_ratio]
    terms += [ratio < 1.25**power for power in (1, 2, 3)] + [np.ones(len(truth))]
    ranges = range_index(truth)
    sums = np.array([np.bincount(ranges, term, RANGE_COUNT) for term in terms], np.float64).T
    sums = np.vstack([sums.sum(axis=0), sums])
    with np.errstate(invalid="ignore"):
        rows = sums[:, :-1] / sums[:, -1:]
    rows[:, 4] = 100 * np.sqrt((rows[:, 3] - rows[:, 4] ** 2).clip(min=0))
    rows[:, 2:4] = np.sqrt(rows[:, 2:4])
    return np.column_stack([rows, sums[:, -1]])
