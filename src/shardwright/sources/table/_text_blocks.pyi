from collections.abc import Callable
from typing import Any

def characters(data: Any, /) -> int: ...
def inner_line_ends(data: Any, /) -> int: ...
def split_cells(
    data: bytes,
    delimiter: bytes,
    quote: bytes,
    width: int,
    max_rows: int,
    allocate: Callable[[int], Any],
    /,
) -> tuple[int, Any, Any]: ...
def count_objects(data: bytes, row: Any, max_missing: int, /) -> int: ...
def split_objects(
    data: bytes, row: Any, max_missing: int, allocate: Callable[[int], Any], /
) -> list[tuple[int, Any, Any, Any]]: ...
