"""Built from native/."""

import array

def read_all(
    requests: list[tuple[str, int, int, int]], place: array.array[int], /
) -> list[bytes | None]:
    """Returns the bytes of each (path, offset, size, version), or None if it cannot.

    An offset of -1 asks for a whole file. `place` holds the number of the file that is being read.
    """
