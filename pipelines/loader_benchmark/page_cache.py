"""Puts files into the page cache or takes them out, and checks how much of them is there."""

import ctypes
import mmap
import os
from collections.abc import Sequence

import numpy as np

from shardwright.storage import local

_READ_SIZE = 1 << 20
_mincore = ctypes.CDLL(None, use_errno=True).mincore
_mincore.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p)


def fill(paths: Sequence[str]) -> float:
    """Returns the fraction that is then cached, which is under 1 if memory is short."""
    if (fraction := cached_fraction(paths)) == 1:
        return fraction
    for path in paths:
        with open(path, "rb", buffering=0) as file:
            while file.read(_READ_SIZE):
                pass
    return cached_fraction(paths)


def evict(paths: Sequence[str]) -> float:
    """Returns the fraction that is still cached. A file on tmpfs, for example, stays cached."""
    os.sync()  # A page that is not yet written cannot be evicted.
    for path in paths:
        local.evict(path)
    return cached_fraction(paths)


def cached_fraction(paths: Sequence[str]) -> float:
    cached = pages = 0
    for path in filter(os.path.getsize, paths):
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapped:
            flags = np.zeros(-(-len(mapped) // mmap.PAGESIZE), np.uint8)
            if _mincore(
                np.frombuffer(mapped, np.uint8).ctypes.data, len(mapped), flags.ctypes.data
            ):
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), path)
        cached += int((flags & 1).sum())
        pages += len(flags)
    return cached / max(pages, 1)
