"""Names for the array types in signatures."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Bools = NDArray[np.bool_]
Floats = NDArray[np.float64]
Floats32 = NDArray[np.float32]
Ints = NDArray[np.int64]
UInt8s = NDArray[np.uint8]
UInt16s = NDArray[np.uint16]


def frozen(values: object, dtype: type = np.float64) -> Array:
    """A read-only copy, for arrays that many values share."""
    array: Array = np.array(values, dtype=dtype)
    array.flags.writeable = False
    return array
