"""The source of plain text, which it reads as a table with the columns `text` and `filename`."""

import dataclasses
import functools
import re
from collections.abc import Sequence

from shardwright.errors import BuildError
from shardwright.formats.file_sets import list_files
from shardwright.formats.table import COMPRESSED, TableScan, format_by_name
from shardwright.schema.splits import Fractions
from shardwright.sources import credentials
from shardwright.sources.base import Listing, Processing
from shardwright.sources.settings import settings_of
from shardwright.sources.table import discovery, text_units
from shardwright.sources.table.options import ENCODING_HELP, SEED_HELP, SHUFFLE_HELP, TableOptions
from shardwright.sources.table.source import TableSource
from shardwright.storage import compression
from shardwright.storage.input_file import FileRange
from shardwright.storage.listing import FileTree
from shardwright.util.options import check_choice, option
from shardwright.util.terminal import sample_names

_TEXT_NAME = re.compile(rf"\.te?xt{COMPRESSED}$", re.IGNORECASE)
_NOT_DATA = re.compile(
    rf"(^|/)((README|LICEN[CS]E|NOTICE)(\.[^/]*)?|_SUCCESS)$|\.json{COMPRESSED}$", re.IGNORECASE
)
_CONTROL_CODE = re.compile(rb"[\x01-\x08\x0e-\x1a\x7f]")
_SNIFF_SIZE = 1024
_MAX_NAMED_SECRETS = 20


@dataclasses.dataclass(frozen=True, kw_only=True)
class TextOptions:
    unit: str = option("line", "what one example is (default: line)", choices=text_units.UNITS)
    encoding: str | None = option(None, ENCODING_HELP, metavar="NAME")
    shuffle: bool = option(False, SHUFFLE_HELP)
    seed: int | None = option(None, SEED_HELP)

    def __post_init__(self) -> None:
        check_choice("unit", self.unit, text_units.UNITS)
        object.__setattr__(self, "seed", self.as_table_options().seed)

    def as_table_options(self) -> TableOptions:
        return TableOptions(encoding=self.encoding, shuffle=self.shuffle, seed=self.seed)


@dataclasses.dataclass(frozen=True)
class TextSource(TableSource):
    text_options: TextOptions = dataclasses.field(default_factory=TextOptions)

    def scan(self, fractions: Fractions | None) -> TableScan:
        tree = list_files(self.root)
        return discovery.scan_files(
            tree,
            _choose(tree),
            self.options,
            fractions,
            functools.partial(_as_text, self.text_options.unit),
            lambda file: {"filename": file.name},
        )

    def list(self) -> Listing:
        return dataclasses.replace(
            super().list(),
            settings=settings_of(self.text_options),
            processing=Processing(incidental=["filename"]),
        )


def text_source(root: str, options: TextOptions, split_fractions: str | None) -> TextSource:
    # Equal texts go to the same split, whichever files they are in.
    as_table = dataclasses.replace(options.as_table_options(), split_key=split_fractions and "text")
    return TextSource(root, as_table, split_fractions, text_options=options)


def _as_text(unit: str, root: str, file: FileRange) -> tuple[str, discovery.Scan]:
    return "text", functools.partial(text_units.TextReader.scan, unit=unit)


def _choose(tree: FileTree) -> Sequence[FileRange]:
    if tree.is_one_file:
        return tree.files
    data = [f for f in tree.files if not (_NOT_DATA.search(f.name) or format_by_name(f.name))]
    candidates = dataclasses.replace(tree, files=data)
    files = candidates.choose(lambda name: bool(_TEXT_NAME.search(name)), _is_text, _SNIFF_SIZE)[0]
    others = {file.name for file in tree.files} - {file.name for file in files}
    secret = credentials.find(tree, files)
    files = [file for file in files if file.name not in secret]
    if not files and not tree.broken:
        only = f", only {sample_names(others | secret)}" if others or secret else ""
        raise BuildError(f"{tree.root} holds no plain text file{only}")
    if secret:
        names = sample_names(secret, _MAX_NAMED_SECRETS)
        tree.notes.append(f"Skipped private keys and files of credentials: {names}.")
    if others:
        tree.notes.append(f"Skipped files that are not plain text: {sample_names(others)}.")
    return files


def _is_text(head: bytes) -> bool:
    has_mark = head.startswith((b"\xff\xfe", b"\xfe\xff"))
    if compression.sniff(head) or has_mark:
        return True
    if b"\0" not in head:
        return not head.startswith(b"%PDF")
    # Text can have a stray NUL. Binary data has many, or other control codes too.
    has_few = head.count(0) <= max(1, len(head) // 16)
    return has_few and not _CONTROL_CODE.search(head)
