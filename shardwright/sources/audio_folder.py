"""A folder of audio: `[<split>/][<class>/]<audio>`."""

import dataclasses
from collections.abc import Iterator, Sequence

from shardwright.media.audio import codec, kinds
from shardwright.schema.field import NO_LABEL, Example, Field
from shardwright.sources import sidecars
from shardwright.sources.base import InputFile, Item, Listing
from shardwright.sources.folder import FolderOptions, MediaType, list_folder
from shardwright.sources.hooks import Hooks

AUDIO = MediaType("audio files", kinds.has_audio_extension, kinds.sniff, kinds.SNIFF_SIZE)


class DescribingSource(Hooks):
    """One whose examples each hold what `described` gives."""

    describes_audio = True


@dataclasses.dataclass(frozen=True)
class AudioFolderSource(DescribingSource):
    root: str
    options: FolderOptions = dataclasses.field(default_factory=FolderOptions)

    def list(self) -> Listing:
        """An item's `meta` says whether the dataset has labels."""
        listing = list_folder(self.root, AUDIO, self.options)
        if not listing.class_names:
            return listing
        label = Field("label", "label", class_names=tuple(listing.class_names))
        items = [item._replace(meta=True) for item in listing.items]
        return dataclasses.replace(listing, items=items, fields=[label, *listing.fields])

    def load(self, item: Item, files: Sequence[InputFile]) -> Iterator[Example]:
        yield {
            **described(files[0].read()),
            "filename": item.key,
            **({"label": item.group or NO_LABEL} if item.meta else {}),
            **sidecars.load(files[1:]),
        }


def described(audio: bytes) -> Example:
    """`audio`, with its `sample_rate`, `channels` and `num_samples`."""
    return {"audio": audio, **codec.describe(audio)._asdict()}
