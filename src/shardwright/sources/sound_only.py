"""Finds the recordings that are named like videos, such as an MP4 with only sound.

An MP4 may list its tracks at its end, so its first bytes cannot tell.
"""

import posixpath

from shardwright.media.video.kinds import has_video_extension
from shardwright.storage.input_file import FileRange, InputFile
from shardwright.storage.listing import FileTree
from shardwright.storage.scanning import Scan

_THREADS = 8
_HEADER_SIZE = 256 << 10  # Opening a file reads about this much.


def find(tree: FileTree) -> set[str]:
    """Returns their names. A damaged file is among them if others of its extension are."""
    files = [file for file in tree.files if has_video_extension(file.name)]
    scans = [Scan(_has_only_sound, (file,), (file,)) for file in files]
    results = tree.scan(scans, _THREADS, _HEADER_SIZE)
    answers = {file.name: result for file, result in zip(files, results, strict=True)}
    extensions = {_extension(name) for name, answer in answers.items() if answer is True}
    return {name for name, answer in answers.items() if answer and _extension(name) in extensions}


def _extension(name: str) -> str:
    return posixpath.splitext(name)[1].lower()


def _has_only_sound(root: str, file: FileRange) -> bool:
    from shardwright.media.video import decode  # Late: most folders of audio do not need PyAV.

    with InputFile(root, file).open(1 << 16) as opened:
        return decode.has_only_sound(opened)
