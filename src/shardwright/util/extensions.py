"""Imports the optional C extensions. Without one, the results are the same but slower."""

import importlib
import os
import types

from shardwright.util.terminal import tell

# The processes that this one starts inherit the variable, and so do not repeat the note.
_NOTED = "_SHARDWRIGHT_NOTED_MISSING_EXTENSION"


def load(name: str) -> types.ModuleType | None:
    """Returns an extension, or None if it cannot be imported. The first failure prints a note.

    Args:
        name: The extension's full name, such as "shardwright.formats._records".
    """
    try:
        return importlib.import_module(name)
    except ImportError as error:
        if _NOTED not in os.environ:
            os.environ[_NOTED] = "1"
            tell(
                f"Note: a C extension is missing ({error}). Without the extensions, tables, JPEG "
                "and FLAC take up to several times as long. Install GCC 12 or later or Clang, and "
                "then install Shardwright again. `pip install -v` shows the compiler's errors."
            )
        return None
