"""Detects a CSV file's delimiter and header, and rejects a file that is ambiguous."""

import collections
import csv
import functools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from shardwright.errors import BadInputError, BuildError
from shardwright.formats.table import COMPRESSED, MAX_ROW
from shardwright.media.audio.kinds import has_audio_extension
from shardwright.media.image.kinds import has_image_extension
from shardwright.schema.field import free_name
from shardwright.sources.table import cell_types
from shardwright.sources.table.options import TableOptions
from shardwright.sources.table.text_file import TextFile

_DELIMITERS = ",;\t|"
_NOT_CSV = re.compile(rf"\.(te?xt|data?|log|md){COMPRESSED}$", re.IGNORECASE)
_FILE_NAME = r"\.[A-Za-z][A-Za-z0-9]{1,4}$"
_URL = "^[a-z0-9]+://"
_TRUTH = "^(true|false)$"
_YEAR = "^(18|19|20)[0-9][0-9]$"
_SAMPLE_SIZE, _SAMPLE_ROWS, _MAX_TITLE_ROWS = 64 << 10, 100, 20


class Dialect(NamedTuple):
    delimiter: str
    quote: str
    escape: str | None = None
    is_padded: bool = False  # Whether a space follows each delimiter.

    @property
    def separator(self) -> str:
        """Parsers take one character, so ASCII's unit separator replaces a longer delimiter."""
        return self.delimiter if len(self.delimiter) == 1 else "\x1f"

    def reader(self, lines: Iterable[str], strict: bool = True) -> Any:
        if self.separator != self.delimiter:
            lines = (line.replace(self.delimiter, self.separator) for line in lines)
        if self.escape:
            # Python drops a backslash that escapes nothing, as in C:\temp. Spark keeps it.
            special = re.escape(f"\\\"'\r\n{self.delimiter}")
            lines = map(functools.partial(re.compile(rf"(\\[{special}])|\\").sub, _escaped), lines)
        csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW))
        quoting = {"quoting": csv.QUOTE_NONE} if self.quote == "none" else {"quotechar": self.quote}
        details: dict[str, Any] = {"skipinitialspace": self.is_padded, "strict": strict, **quoting}
        return csv.reader(lines, delimiter=self.separator, escapechar=self.escape, **details)


def _escaped(backslash: re.Match[str]) -> str:
    return backslash[1] or "\\\\"


class Header(NamedTuple):
    dialect: Dialect
    names: list[str]
    written: list[str] | None  # The header's cells, if the file has a header.


class _Row(NamedTuple):
    lines_before: int
    lines_to_its_end: int
    cells: list[str]


def read_header(text: TextFile, name: str, options: TableOptions) -> Header:
    """Consumes the lines before the first row of data."""
    for _ in range(options.skip_rows or 0):
        text.take_lines(text.peek_lines(1)[:1])
    delimiter = options.delimiter
    # Excel writes this hint.
    stated = re.fullmatch(r'"?sep=(.)"?\s*', "".join(text.peek_lines(1)[:1]))
    if stated:
        delimiter = delimiter or stated[1]
        text.take_lines([stated.string])
    lines = text.peek_lines(_SAMPLE_SIZE)
    dialect = Dialect(",", options.quote or '"', options.escape)
    dialect = dialect._replace(delimiter=delimiter or _find_delimiter(lines, name, dialect))
    if len(dialect.delimiter) > 1:
        dialect = dialect._replace(quote="none")
    rows = list(_rows(dialect, lines))
    if not rows:
        raise BadInputError("empty file")
    first = rows[0]
    line = text.line_number + first.lines_before
    if len(first.cells) > 1 and all(cell.startswith(" ") for cell in first.cells[1:]):
        dialect = dialect._replace(is_padded=dialect.delimiter != " ")
        first = next(_rows(dialect, lines))
    if len(first.cells) == 1 and not (delimiter or options.header) and _NOT_CSV.search(name):
        raise BuildError(
            "found no delimiter in it. If it is plain text, use `shardwright build text`. If it "
            "has columns, pass --delimiter, and if it has just one, --header yes or --header no"
        )
    if options.header == "no":
        return Header(dialect, [f"column_{n + 1}" for n in range(len(first.cells))], None)
    if options.skip_rows is None and options.header is None:
        _reject_title(rows, text.line_number)
    if options.header is None:
        _reject_numeric_header(first.cells, line, is_rarely_headed=dialect.delimiter == "::")
        _reject_data_like_header(rows, line)
    text.take_lines(lines[: first.lines_to_its_end])
    return Header(dialect, _names(first.cells, line), first.cells)


def reject_doubtful_header(header: Header, columns: pa.RecordBatch, decimal: str | None) -> None:
    """Raises BuildError if the first row could be data as well as the columns' names.

    Args:
      header: what `read_header` returned.
      columns: the cells of the first block of rows after it.
      decimal: the decimal mark, if the user gave it.
    """
    names = [name.strip() for name in header.written or ()]
    below = [pc.utf8_trim_whitespace(column) for column in columns.columns]
    pairs = [(name, cells) for name, cells in zip(names, below, strict=True) if name]
    recurring = [name for name, cells in pairs if _is_frequent(name, cells)]
    numbered = [(name, cells) for name, cells in pairs if name.isdecimal()]
    alike = [name for name, cells in pairs if _is_like_its_column(name, cells)]
    if len(recurring) > 1:
        doubt = f"{recurring[0]!r} and {recurring[1]!r}, which are also values of their columns"
    elif recurring:
        doubt = f"{recurring[0]!r}, which is also a value of its column"
    elif alike:
        doubt = f"{alike[0]!r}, which is like the values below it"
    elif numbered and not _are_numbered_columns(numbered, decimal):
        doubt = f"the number {numbered[0][0]}, which may be a value"
    else:
        return
    # In `id,spam` above `1,spam` and `2,ham`, the first name settles it.
    if len(recurring) > 1 or not any(_cannot_be_a_value(*pair, decimal) for pair in pairs):
        raise BuildError(
            f"its first row has {doubt}. Pass --header no if it is data, or --header yes"
        )


def _cannot_be_a_value(name: str, cells: pa.Array, decimal: str | None) -> bool:
    """Returns whether it is a word above numbers, times, truth values or the names of files."""
    if name in cell_types.NULLS or cell_types.is_number(name) or name[0].isdecimal():
        return False
    if not any(map(str.isalpha, name)):  # Such as `?` or `-`, which mark a missing value.
        return False
    if "." not in name and not pc.match_substring_regex(cells, _FILE_NAME).false_count:
        return True
    kind = cell_types.infer_column(name, cells, decimal).kind
    return kind not in ("text", "null") and name.lower() not in ("true", "false")


def _is_like_its_column(name: str, cells: pa.Array) -> bool:
    """Returns whether it is a URL, a truth value or a file's name, above others of its kind."""
    extension = re.search(_FILE_NAME, name)
    if extension and (has_image_extension(name) or has_audio_extension(name)):
        pattern = _FILE_NAME
    elif re.match(_URL, name):
        pattern = _URL
    elif extension:  # A name such as `file.path` has an ending that no value has.
        pattern = f"{re.escape(extension[0])}$"
        return pc.match_substring_regex(cells, pattern, ignore_case=True).true_count > 0
    elif re.match(_TRUTH, name, re.IGNORECASE):
        pattern = _TRUTH
    else:
        return False
    matches = pc.match_substring_regex(cells, pattern, ignore_case=True)
    return matches.true_count >= matches.false_count


def _are_numbered_columns(numbered: Sequence[tuple[str, pa.Array]], decimal: str | None) -> bool:
    """Returns whether the names are years in order, or count columns that hold no integers."""
    if len(numbered) < 2 or any(len(name) > 4 for name, _ in numbered):
        return False
    numbers = [int(name) for name, _ in numbered]
    if all(re.fullmatch(_YEAR, name) for name, _ in numbered):
        is_year = pc.match_substring_regex(numbered[0][1], _YEAR)
        is_ordered = numbers in (sorted(numbers), sorted(numbers, reverse=True))
        return is_ordered and is_year.true_count <= is_year.false_count
    is_counting = numbers[0] in (0, 1) and numbers == list(range(numbers[0], numbers[-1] + 1))
    kinds = (cell_types.infer_column(*pair, decimal).kind for pair in numbered)
    return is_counting and "int" not in kinds


def _is_frequent(value: str, column: pa.Array) -> bool:
    """A long list of words may hold `word` by chance, and a column of classes one stray name."""
    count = pc.equal(column, value).true_count
    if not count:
        return False
    usual_count = len(column) / len(column.unique())
    is_stray = count == 1 and usual_count > 50
    return 100 * count >= len(column) or (usual_count >= 2 and not is_stray)


def _rows(dialect: Dialect, lines: Sequence[str]) -> Iterator[_Row]:
    reader, before, count = dialect.reader(lines, strict=False), 0, 0
    for row in reader:
        if "".join(row).strip():
            yield _Row(before, reader.line_num, row)
            count += 1
            if count == _SAMPLE_ROWS:
                return
        before = reader.line_num


def _usual_width(rows: Sequence[_Row]) -> tuple[int, float]:
    """Returns the most common number of cells, and the fraction of the rows that have it."""
    counts = collections.Counter(len(row.cells) for row in rows)
    width, count = max(counts.items(), key=lambda each: each[1], default=(1, 0))
    return width, count / max(1, len(rows))


def _find_delimiter(lines: Sequence[str], name: str, dialect: Dialect) -> str:
    scores = {}
    for delimiter in filter("".join(lines).__contains__, _DELIMITERS):
        rows = list(_rows(dialect._replace(delimiter=delimiter), lines))
        width, share = _usual_width(rows)
        in_header = len(rows[0].cells) if rows else 1
        if in_header > 1 or (width > 1 and (share > 0.5 or delimiter == ",")):
            scores[delimiter] = (share if width > 1 else 0, in_header == width, in_header > 1)
    even = [delimiter for delimiter, score in scores.items() if score[:2] == (1, True)]
    colons = {line.count("::") for line in lines[:_SAMPLE_ROWS] if line.strip()}
    if len(colons) == 1 and colons != {0} and not even:  # As in MovieLens.
        return "::"
    is_tsv = re.search(rf"\.(tsv|tab){COMPRESSED}$", name, re.IGNORECASE)
    if is_tsv and ("\t" in scores or not any(score[1] for score in scores.values())):
        return "\t"
    best = [delimiter for delimiter, score in scores.items() if score == max(scores.values())]
    if len(best) > 1:
        raise BuildError(
            f"its cells could be separated by {' or by '.join(map(repr, best))}. Pass --delimiter"
        )
    return best[0] if best else ","


def _reject_title(rows: Sequence[_Row], first_line: int) -> None:
    def filled(row: _Row) -> int:
        return sum(bool(cell.strip()) for cell in row.cells)

    width, share = _usual_width(rows)
    first, fullest = rows[0], max(rows[:_MAX_TITLE_ROWS], key=filled)
    is_short = len(first.cells) < width and share * len(rows) >= 2
    is_padded = bool(first.cells[0].strip()) and filled(first) <= filled(fullest) / 2
    if is_short or (is_padded and len(first.cells) == len(fullest.cells)):
        raise BuildError(
            f"line {first_line + first.lines_before} names {filled(first)} of {width} columns. If "
            f"it is a title, pass --skip-rows {first_line - 1 + fullest.lines_before}; if it is "
            "the header, --header yes, and --delimiter if that is not right"
        )


def _reject_numeric_header(first: Sequence[str], line: int, is_rarely_headed: bool) -> None:
    """Beside other names, a whole number such as a year can name a column."""
    numbers = [cell for cell in first if cell_types.is_number(cell) and re.search("[0-9]", cell)]
    filled = [cell for cell in first if cell.strip()]
    are_whole = all(re.fullmatch(r"\s*\d+\s*", number) for number in numbers)
    if numbers and (is_rarely_headed or numbers == filled or not are_whole):
        raise BuildError(
            f"line {line} has numbers, such as {numbers[0]}, where the columns' names should be. "
            "Pass --header no if it is data, or --header yes"
        )


def _reject_data_like_header(rows: Sequence[_Row], line: int) -> None:
    """A name such as `img1.jpg` above `img2.jpg` and `img3.jpg` is a value."""
    for column in zip(*(row.cells for row in rows), strict=False) if len(rows) > 2 else ():
        is_patterned = re.search("[0-9]", column[0]) and re.search("[-./]", column[0])
        if is_patterned and len({re.sub("[0-9]+", "0", cell) for cell in column}) == 1:
            raise BuildError(
                f"line {line} has {column[0]!r} where a column's name should be, which is like "
                "the values below it. Pass --header no if it is data, or --header yes"
            )


def _names(written: Sequence[str], line: int) -> list[str]:
    for name, count in collections.Counter(filter(str.strip, written)).items():
        if count > 1:
            raise BuildError(
                f"line {line} names two columns {name!r}. Rename one, or pass --header no if it "
                "is data"
            )
    return [
        name if name.strip() else free_name(f"column_{number}", written)
        for number, name in enumerate(written, 1)
    ]
