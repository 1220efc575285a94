"""The source classes that the released builders import, on top of today's builders."""

import dataclasses
from collections.abc import Sequence

from shardwright.builders import audio_folder, librispeech_flac
from shardwright.builders.image_folder import (
    ImageFolderOptions,
    ImageFolderSource,
    ImageNetKeysSource,
)
from shardwright.builders.librilight import LibriLightOptions, LibriLightSource
from shardwright.sources.base import Item, Listing, Loaded
from shardwright.sources.folder_options import FolderOptions
from shardwright.storage.input_file import InputFile

__all__ = [
    "AudioFolderSource",
    "ImageFolderOptions",
    "ImageFolderSource",
    "ImageNetKeysSource",
    "LibriLightOptions",
    "LibriLightSource",
    "LibriSpeechSource",
]


@dataclasses.dataclass(frozen=True)
class AudioFolderSource:
    root: str
    options: FolderOptions = dataclasses.field(default_factory=FolderOptions)

    def list(self) -> Listing:
        return audio_folder.list_recordings(self.root, self.options)

    def load(self, item: Item, files: Sequence[InputFile]) -> Loaded:
        return audio_folder.AudioFolder.examples(item, files)


@dataclasses.dataclass(frozen=True)
class LibriSpeechSource:
    root: str

    def list(self) -> Listing:
        return librispeech_flac.list_utterances(self.root)

    def load(self, item: Item, files: Sequence[InputFile]) -> Loaded:
        return librispeech_flac.LibrispeechFlac.examples(item, files)
