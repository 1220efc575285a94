"""Times one loader's first epoch of photos, in a process of its own, or writes its input.

    streaming_loaders write LOADER SOURCE OUT SHARD_BYTES
    streaming_loaders read LOADER PATH CACHE WORKERS

MosaicML and LitData get the fastest transform that we know for them, from simplejpeg and OpenCV.
"""

import importlib
import json
import os
import pathlib
import sys
import time
import types
from collections.abc import Callable, Iterable, Sized
from typing import Any

from benchmarks.peers.shard_writers import read, shuffled_files

BATCH_SIZE, SIZE = 32, 224

# Takes the path, the cache's folder and the number of workers, and gives each batch's images.
Opener = Callable[[str, str, int], Iterable[Sized]]


def _transform() -> Callable[[bytes], Any]:
    sys.path.append(str(pathlib.Path(__file__).parents[2] / "pipelines/loader_benchmark"))
    tools = importlib.import_module("loaders.opencv_tools")
    job = types.SimpleNamespace(workload="crop", size=SIZE)
    return lambda data: tools.transform(data, job)


def ours() -> Opener:
    from shardwright import ImageLoader
    from shardwright import open as open_dataset

    def batches(path: str, cache: str, workers: int) -> Iterable[Sized]:
        dataset = open_dataset(path, cache_dir=cache or None)
        return (batch["image"] for batch in ImageLoader(dataset, BATCH_SIZE, SIZE, workers=workers))

    return batches


def mosaicml() -> Opener:
    from streaming import StreamingDataset
    from torch.utils.data import DataLoader

    transform = _transform()

    class Images(StreamingDataset):
        def get_item(self, *arguments: Any, **options: Any) -> tuple[Any, int]:
            sample = super().get_item(*arguments, **options)
            return transform(sample["image"]), sample["label"]

    def batches(path: str, cache: str, workers: int) -> Iterable[Sized]:
        images = Images(
            remote=path, local=cache, shuffle=True, batch_size=BATCH_SIZE, predownload=1024
        )
        for stream in images.streams:  # Forked workers would share its connection.
            stream._downloader.clean_up()  # noqa: SLF001
        loader: Iterable[Any] = DataLoader(
            images, BATCH_SIZE, num_workers=workers, multiprocessing_context="fork"
        )
        return (pixels for pixels, _ in loader)

    return batches


def litdata() -> Opener:
    from litdata import StreamingDataLoader, StreamingDataset
    from litdata.streaming import downloader

    # Its fastest downloader, obstore, otherwise insists on TLS.
    downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True  # noqa: SLF001
    transform = _transform()

    def batches(path: str, cache: str, workers: int) -> Iterable[Sized]:
        images = StreamingDataset(
            path,
            cache_dir=cache,
            shuffle=True,
            drop_last=False,
            max_cache_size="100GB",
            max_pre_download=4,
            transform=lambda sample: (transform(sample[0]), sample[1]),
        )
        loader = StreamingDataLoader(
            images, batch_size=BATCH_SIZE, num_workers=workers, multiprocessing_context="fork"
        )
        return (pixels for pixels, _ in loader)

    return batches


def write_mosaicml(source: str, out: str, shard_size: int) -> None:
    from streaming import MDSWriter

    columns = {"image": "bytes", "label": "int"}
    with MDSWriter(out=out, columns=columns, size_limit=shard_size) as writer:
        for file in shuffled_files(source):
            writer.write({"image": read(source, file), "label": file.label})


def write_litdata(source: str, out: str, shard_size: int) -> None:
    from litdata.streaming import Cache

    os.makedirs(out)
    chunks = Cache(out, chunk_bytes=shard_size)
    for number, file in enumerate(shuffled_files(source)):
        chunks[number] = read(source, file), file.label
    chunks.done()
    chunks.merge()


def time_epoch(loader: str, path: str, cache: str, workers: int) -> dict[str, float]:
    """The clock starts after the imports, and before the dataset is opened."""
    importlib.import_module("boto3")  # Some libraries import it early, and some late.
    batches = {"ours": ours, "mosaicml": mosaicml, "litdata": litdata}[loader]()
    started, images, first_batch = time.perf_counter(), 0, 0.0
    for batch in batches(path, cache, workers):
        images += len(batch)
        seconds = time.perf_counter() - started
        first_batch = first_batch or seconds
    return {"images": images, "seconds": seconds, "first_batch": first_batch}


def main(action: str, loader: str, path: str, folder: str, number: str) -> None:
    if action == "write":
        {"mosaicml": write_mosaicml, "litdata": write_litdata}[loader](path, folder, int(number))
    else:
        print(json.dumps(time_epoch(loader, path, folder, int(number))))


if __name__ == "__main__":
    main(*sys.argv[1:])
