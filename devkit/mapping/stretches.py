"""The stretches of time in which something holds."""

import numpy as np

from devkit.arrays import Bools, Ints


def stretches(times: Ints, holds: Bools) -> Ints:
    """(N, 2) the first and last time of each run of True."""
    edges = np.flatnonzero(np.diff(holds, prepend=False, append=False)).reshape(-1, 2)
    return times.take(edges - (0, 1))
