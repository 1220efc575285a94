"""The NumPy types in which loaders give numbers."""

from typing import Any

import numpy as np

from shardwright.schema.field import Field

_TYPES = {"int": np.int64, "float": np.float32, "double": np.float64, "bool": np.bool_}


def array_type(field: Field) -> Any:
    """One that holds all of the field's stored values; None if they are not numbers."""
    dtype = _TYPES.get(field.held_as)
    return np.uint64 if dtype and field.dtype == "uint64" else dtype
