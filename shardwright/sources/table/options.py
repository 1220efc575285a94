"""The options of the table builder. docs/tables.md describes each."""

import codecs
import dataclasses
from collections.abc import Sequence

from shardwright.errors import UsageError
from shardwright.options import check_choice, check_int

_NAMED_DELIMITERS = {"tab": "\t", "\\t": "\t", "space": " "}


@dataclasses.dataclass(frozen=True, kw_only=True)
class TableOptions:
    schema: str | None = None
    image_column: Sequence[str] = ()
    audio_column: Sequence[str] = ()
    label_column: Sequence[str] = ()
    media_root: str | None = None
    split_column: str | None = None
    split_key: str | None = None
    encoding: str | None = None
    delimiter: str | None = None
    quote: str | None = None
    escape: str | None = None
    decimal: str | None = None
    skip_rows: int | None = None
    header: str | None = None

    def __post_init__(self) -> None:
        for name in ("image_column", "audio_column", "label_column"):
            given = getattr(self, name)
            object.__setattr__(self, name, (given,) if isinstance(given, str) else tuple(given))
        if self.delimiter is not None:
            delimiter = _NAMED_DELIMITERS.get(self.delimiter, self.delimiter)
            if len(delimiter) != 1 or delimiter in ("\r", "\n", self.quote):
                raise UsageError(f"delimiter must be one character, or tab; got {delimiter!r}")
            object.__setattr__(self, "delimiter", delimiter)
        if self.quote is not None:
            check_choice("quote", self.quote, ('"', "'", "none"))
        if self.escape is not None:
            check_choice("escape", self.escape, ("\\",))
        if self.decimal is not None:
            check_choice("decimal", self.decimal, (".", ","))
        if self.header is not None:
            check_choice("header", self.header, ("yes", "no"))
        if self.skip_rows is not None:
            check_int("skip_rows", self.skip_rows, least=0)
        if self.encoding is not None:
            try:
                "".encode(codecs.lookup(self.encoding).name)
            except LookupError as error:
                raise UsageError(f"encoding {self.encoding!r} is not a known one") from error
