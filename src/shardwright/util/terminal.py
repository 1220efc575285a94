"""Prints messages for the user to standard error."""

import re
import sys
from collections.abc import Iterable

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Escapes control characters and surrogates, which a file name can contain."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)


def one_line(text: str) -> str:
    """Also escapes line breaks, so that a name cannot pass for another line of a message."""
    return printable(text).replace("\n", "\\n")


def tell(message: str) -> None:
    import tqdm  # Lazy, to keep `--help` fast.

    tqdm.tqdm.write(printable(message), file=sys.stderr)  # It goes above the progress bar.


def sample_names(names: Iterable[str], most: int = 3) -> str:
    ordered = sorted(names)
    more = f" and {len(ordered) - most} more" if len(ordered) > most else ""
    return one_line(", ".join(ordered[:most])) + more
