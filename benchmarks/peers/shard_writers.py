"""Other writers of folders of media. Usage: shard_writers WRITER SOURCE OUT

Lance, WebDataset and MosaicML write the same three features as we do, shuffled, as raw bytes, with
no checksum and no check. Pillow and PyAV only write the images that a build would store.
"""

import functools
import io
import multiprocessing
import os
import random
import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple

SHARD_SIZE = 128 << 20
SHORT_SIDE, QUALITY = 256, 90


class File(NamedTuple):
    name: str
    label: int


def shuffled_files(source: str) -> list[File]:
    classes = sorted(entry.name for entry in os.scandir(f"{source}/train") if entry.is_dir())
    files = [
        File(f"train/{folder}/{name}", label)
        for label, folder in enumerate(classes)
        for name in os.listdir(f"{source}/train/{folder}")
    ]
    random.Random(0).shuffle(files)
    return files


def read(source: str, file: File) -> bytes:
    with open(f"{source}/{file.name}", "rb", buffering=0) as opened:
        return opened.read()


def lance(source: str, out: str) -> None:
    import pyarrow as pa
    from lance import write_dataset

    schema = pa.schema({"image": pa.large_binary(), "label": pa.int64(), "filename": pa.string()})

    def batches() -> Iterator[pa.RecordBatch]:
        files = shuffled_files(source)
        for start in range(0, len(files), 512):
            part = files[start : start + 512]
            names, labels = zip(*part, strict=True)
            yield pa.record_batch(
                [[read(source, file) for file in part], labels, names], schema=schema
            )

    write_dataset(batches(), out, schema)


def webdataset(source: str, out: str) -> None:
    sys.modules["torch"] = None  # type: ignore[assignment]  # Importing it would take seconds.
    from webdataset import ShardWriter

    os.makedirs(out)
    with ShardWriter(f"{out}/%05d.tar", maxsize=SHARD_SIZE, verbose=0) as writer:
        for file in shuffled_files(source):
            key = os.path.splitext(file.name)[0]
            writer.write({"__key__": key, "jpg": read(source, file), "cls": file.label})


def mosaicml(source: str, out: str) -> None:
    from streaming import MDSWriter

    columns = {"image": "bytes", "label": "int", "filename": "str"}
    with MDSWriter(out=out, columns=columns, size_limit=SHARD_SIZE) as writer:
        for file in shuffled_files(source):
            writer.write({"image": read(source, file), "label": file.label, "filename": file.name})


def _shrunk(path: str) -> bytes:
    from PIL import Image

    image = Image.open(path)
    scale = min(1, SHORT_SIDE / min(image.size))
    size = round(image.width * scale), round(image.height * scale)
    image.draft("RGB", size)
    encoded = io.BytesIO()
    image.convert("RGB").resize(size).save(encoded, "JPEG", quality=QUALITY)
    return encoded.getvalue()


def _frames(path: str) -> bytes:
    import av
    import simplejpeg

    with av.open(path) as video:
        frames = (frame.to_ndarray(format="rgb24") for frame in video.decode(video=0))
        encode = functools.partial(simplejpeg.encode_jpeg, quality=QUALITY, colorsubsampling="420")
        return b"".join(map(encode, frames))


def _write_on_every_core(convert: Callable[[str], bytes], paths: list[str], out: str) -> None:
    with multiprocessing.Pool() as pool, open(out, "wb") as file:
        file.writelines(pool.imap(convert, paths, chunksize=1 + len(paths) // 200))


def pillow(source: str, out: str) -> None:
    _write_on_every_core(_shrunk, [f"{source}/{file.name}" for file in shuffled_files(source)], out)


def pyav(source: str, out: str) -> None:
    _write_on_every_core(_frames, [entry.path for entry in os.scandir(source)], out)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
