"""Prints ImageLoader's images per second. Usage: image_loader.py DATASET EPOCHS

It uses only the public API, so it runs on the released commit too.
"""

import sys
import time

import shardwright

dataset, epochs = shardwright.open(sys.argv[1]), int(sys.argv[2])
loader = shardwright.ImageLoader(dataset, batch_size=32, size=224)


def read_epoch() -> int:
    return sum(len(batch["image"]) for batch in loader)


read_epoch()  # This warms up the page cache and the loader.
started = time.perf_counter()
images = sum(read_epoch() for _ in range(epochs))
seconds = time.perf_counter() - started
if images != epochs * len(dataset):
    sys.exit(f"The loader gave {images} images, not {epochs * len(dataset)}")
print(images / seconds)
