"""The errors that a user can act on. The command line prints them without a traceback."""

import contextlib
import errno
import traceback
from collections.abc import Iterator

_OUT_OF_RESOURCES = (errno.ENOMEM, errno.ENOSPC, errno.EDQUOT, errno.EMFILE, errno.ENFILE)
# `pip install ./reading` leaves these out. TFDS or Beam brings each of them.
_MODULES_FOR_BUILDING = ("absl", "apache_beam", "array_record", "etils", "tensorflow_datasets")


class ShardwrightError(Exception):
    """The base of every error that Shardwright raises on purpose."""


class UsageError(ShardwrightError, ValueError):
    """An argument or option is wrong."""


class BadInputError(ShardwrightError):
    """One input is invalid. `--on-error skip` skips only this error and its subclass.

    The message gives only the reason. The build adds the input's name.
    """

    def __str__(self) -> str:
        return super().__str__().replace("\n", "\\n")  # The reason may quote a file's name.


class UnsupportedInputError(BadInputError):
    """One input may well be valid, but it is of a kind that Shardwright cannot store."""


class AmbiguousInputError(ShardwrightError):
    """A valid input needs the user's decision, so `--on-error skip` does not skip it.

    The message gives the reason and the flags. The build adds the input's name.
    """


class BuildError(ShardwrightError):
    """A build failed or was refused. No new dataset is visible."""


class ResourceError(BuildError):
    """A worker ran out of memory, disk space or file descriptors. The input is not at fault."""


class DatasetError(ShardwrightError):
    """A stored dataset is missing or damaged."""


def blame(source: str, error: BaseException) -> BuildError:
    """Returns an error that names the input at which a bug or a storage failure occurred."""
    if isinstance(error, MemoryError):
        return ResourceError(
            f"{source}: ran out of memory, which does not mean that the input is bad. Give the "
            "build more memory or fewer --workers, and run it again"
        )
    if isinstance(error, OSError):
        kind = ResourceError if error.errno in _OUT_OF_RESOURCES else BuildError
        return kind(f"{source}: {error}")
    frames = traceback.extract_tb(error.__traceback__)
    place = f" (at {frames[-1].filename}:{frames[-1].lineno})" if frames else ""
    return BuildError(f"{source}: {type(error).__name__}: {error}{place}")


@contextlib.contextmanager
def blaming(source: str) -> Iterator[None]:
    """Names `source` in any error of the user's code in the block, and in a call of `sys.exit`."""
    try:
        yield
    except ShardwrightError:
        raise
    except (Exception, SystemExit) as error:
        raise blame(source, error) from error


@contextlib.contextmanager
def naming_missing_packages(what: str) -> Iterator[None]:
    """Says what to install, if `what` imports a package that an install for reading lacks."""
    try:
        yield
    except ModuleNotFoundError as error:
        module = (error.name or "").partition(".")[0]
        if module == "tensorflow":
            raise UsageError(f"{what} needs TensorFlow: pip install tensorflow") from error
        if module in _MODULES_FOR_BUILDING:
            raise UsageError(
                f"{what} needs Apache Beam and TFDS, which an install for reading lacks. Run "
                "`pip install .` in Shardwright's repository"
            ) from error
        raise
