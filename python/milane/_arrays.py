"""Turns whatever NumPy accepts into an array that the native module can read."""

from typing import Any

import numpy as np


def dense(data: Any, data_type: str | None, *, convert: bool = False) -> np.ndarray[Any, Any]:
    """Row-major and in the machine's byte order.

    An array keeps its type unless `convert` is set. Lists and Python's numbers get `data_type`,
    or else float32 or int32. No conversion drops a fraction or wraps an integer around.
    """
    array = np.asarray(data)
    dtype = array.dtype.newbyteorder("=")
    if type(data) in (list, tuple, int, float, bool) or (convert and data_type):
        usual = {"f": "float32", "i": "int32", "b": "uint8"}.get(dtype.kind)
        dtype = np.dtype(data_type or usual or dtype)
        with np.errstate(invalid="ignore"):
            is_exact = array.dtype.kind in "biuf" and (
                dtype.kind == "f" or np.array_equal(array.astype(dtype), array)
            )
        if not is_exact:
            raise TypeError(f"{dtype} cannot hold these values")
    return np.require(array, dtype, ["C", "A", "E"])
