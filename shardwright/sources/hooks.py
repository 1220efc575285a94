"""How a built-in source takes a hand in a build, beyond the public `Source` protocol."""

from collections.abc import Sequence

from shardwright.errors import BadInputError
from shardwright.schema.field import Example
from shardwright.settings import Settings
from shardwright.sources.base import Source


class Hooks:
    """A source inherits this to override some of it. No other source's names are looked at."""

    incidental: Sequence[str] = ()  # The features in which duplicates may differ.
    describes_audio = False  # Whether its examples have the figures of their sound's header.

    def media_settings(self, settings: Settings) -> Settings | None:
        """Those by which media is checked and converted; None for neither."""
        return settings

    def finish(self, example: Example) -> None:
        """Completes an example once its media is in its stored form."""

    def file_of(self, example: Example, error: BadInputError) -> str | None:
        """The name of the file, among an item's, whose media is broken."""
        return None


def hooks_of(source: Source) -> Hooks:
    return source if isinstance(source, Hooks) else Hooks()
