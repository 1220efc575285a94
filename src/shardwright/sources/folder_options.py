"""The options of every builder that reads a tree of media files."""

import dataclasses
import os
import re
from collections.abc import Sequence

from shardwright.errors import UsageError
from shardwright.sources.layout import check_layout
from shardwright.util.options import check_choice, option


@dataclasses.dataclass(frozen=True, kw_only=True)
class FolderOptions:
    """See docs/folders.md: each field has a `build` option of the same name."""

    layout: str = option(
        "auto",
        "what the folders are: classes, splits, flat, or their levels, such as split/_/class "
        "(default: auto)",
        metavar="LAYOUT",
    )
    labels_file: str | None = option(None, "the classes in order, one on each line", metavar="FILE")
    label_pattern: str | None = option(
        None, "take the class from a (group) in file names", metavar="REGEX"
    )
    label_table: Sequence[str] = option(
        (), "join a table of labels or captions by file name", metavar="FILE"
    )
    file_column: str | None = option(
        None, "the column of that table that names the files (default: detected)", metavar="NAME"
    )
    label_column: str | None = option(None, "a column of class names", metavar="NAME")
    mask_column: Sequence[str] = option(
        (), "a column of paths to masks, whose values are classes", metavar="NAME"
    )
    split_column: str | None = option(
        None, "the column that names each row's split", metavar="NAME"
    )
    table_option: Sequence[str] = option(
        (), "how to read that table, such as encoding=cp1252", metavar="NAME=VALUE"
    )
    split_list: Sequence[str] = option(
        (), "move the files that a list names into a split", metavar="SPLIT=FILE"
    )
    sidecars: str = option(
        "auto",
        "whether to read metadata.csv, and a .txt, .json or .cls beside each file (default: auto)",
        metavar="yes|no",
    )
    tar_order: bool = option(
        False, "keep the order of tar files, so that planning needs no memory for each example"
    )

    def __post_init__(self) -> None:
        check_layout(self.layout)
        check_choice("sidecars", self.sidecars, ("auto", "yes", "no"))
        for name in ("label_table", "mask_column", "table_option", "split_list"):
            given = getattr(self, name)
            given = [given] if isinstance(given, str | os.PathLike) else given
            object.__setattr__(self, name, tuple(map(os.fspath, given)))
        if self.label_pattern is not None:
            try:
                groups = re.compile(self.label_pattern).groups
            except re.error as error:
                raise UsageError(f"label_pattern {self.label_pattern!r}: {error}") from error
            if groups != 1:
                raise UsageError(
                    f"label_pattern {self.label_pattern!r} needs one (group), around the class"
                )
