"""The errors that a user can act on. The command line prints them without a traceback."""

import traceback


class ShardwrightError(Exception):
    """The base of every error that Shardwright raises on purpose."""


class UsageError(ShardwrightError, ValueError):
    """An argument or option is wrong."""


class BadInputError(ShardwrightError):
    """One input is invalid. This is the only error that `--on-error skip` skips.

    The message gives only the reason. The build adds the input's name.
    """


class BuildError(ShardwrightError):
    """A build failed or was refused. No new dataset is visible."""


class DatasetError(ShardwrightError):
    """A stored dataset is missing or damaged."""


def blame(source: str, error: BaseException) -> BuildError:
    """Returns an error that names the input at which a bug or a storage failure occurred."""
    if isinstance(error, OSError):
        return BuildError(f"{source}: {error}")
    frames = traceback.extract_tb(error.__traceback__)
    place = f" (at {frames[-1].filename}:{frames[-1].lineno})" if frames else ""
    return BuildError(f"{source}: {type(error).__name__}: {error}{place}")
