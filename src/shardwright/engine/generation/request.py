"""What a user asks of the build of a TFDS builder."""

import dataclasses
from typing import Any

from shardwright.formats.settings import Settings


@dataclasses.dataclass(frozen=True, kw_only=True)
class Request:
    """What to build, and where.

    Attributes:
      given: the names of the settings that the user chose.
      download_config: TFDS's DownloadConfig.
    """

    builder: Any
    folder: str
    settings: Settings
    given: frozenset[str]
    download_config: Any
    download_dir: Any = None
    overwrite: bool = False
    update: bool = False
    show_progress: bool = False
