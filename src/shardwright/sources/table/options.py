"""The options of the table builder. docs/tables.md describes each."""

import codecs
import dataclasses
from collections.abc import Sequence

from shardwright.errors import UsageError
from shardwright.util.options import check_choice, check_int, option

ENCODING_HELP = "the text encoding (default: the byte-order mark's, or UTF-8)"
SHUFFLE_HELP = "store the examples in a random order"
SEED_HELP = "the seed of --shuffle (default: 0)"
_NAMED_DELIMITERS = {"tab": "\t", "\\t": "\t", "space": " "}


@dataclasses.dataclass(frozen=True, kw_only=True)
class TableOptions:
    schema: str | None = option(
        None, "the features, as `shardwright schema` prints them", metavar="FILE"
    )
    image_column: Sequence[str] = option((), "a column of paths to images", metavar="NAME")
    mask_column: Sequence[str] = option(
        (), "a column of paths to masks, whose values are classes", metavar="NAME"
    )
    audio_column: Sequence[str] = option((), "a column of paths to audio files", metavar="NAME")
    label_column: Sequence[str] = option((), "a column of class names", metavar="NAME")
    media_root: str | None = option(
        None, "where those paths start (default: the table's folder)", metavar="DIR"
    )
    split_column: str | None = option(
        None, "the column that names each row's split", metavar="NAME"
    )
    split_key: str | None = option(
        None, "the column that --split-fractions hashes (default: the whole row)", metavar="NAME"
    )
    encoding: str | None = option(None, ENCODING_HELP, metavar="NAME")
    delimiter: str | None = option(
        None, "the field separator, such as ';' or tab (default: detected)", metavar="CHARACTER"
    )
    quote: str | None = option(
        None,
        'the quote character, or none if quotes are plain text (default: ")',
        metavar="CHARACTER",
    )
    escape: str | None = option(
        None, "a backslash escapes a quote, as Spark writes it", metavar="\\"
    )
    decimal: str | None = option(
        None, "the decimal mark; the other one separates thousands", metavar=".|,"
    )
    skip_rows: int | None = option(None, "the number of lines above the header")
    header: str | None = option(None, "whether the first row names the columns", metavar="yes|no")
    shuffle: bool = option(False, SHUFFLE_HELP)
    seed: int | None = option(None, SEED_HELP)

    def __post_init__(self) -> None:
        if self.seed is not None:
            check_int("seed", self.seed, least=0)
            if not self.shuffle:
                raise UsageError("seed chooses the order of shuffle, so it needs that")
        elif self.shuffle:
            object.__setattr__(self, "seed", 0)
        for name in ("image_column", "mask_column", "audio_column", "label_column"):
            given = getattr(self, name)
            object.__setattr__(self, name, (given,) if isinstance(given, str) else tuple(given))
        if self.delimiter is not None:
            delimiter = _NAMED_DELIMITERS.get(self.delimiter, self.delimiter)
            is_word = len(delimiter) > 1 and any(c.isalnum() or c == "\\" for c in delimiter)
            if not delimiter or is_word or {"\r", "\n", self.quote} & set(delimiter):
                raise UsageError(
                    f"delimiter must be one character, marks such as ::, or tab; got {delimiter!r}"
                )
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
