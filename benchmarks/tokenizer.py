"""A builder whose `examples` is pure Python. As a script, it runs only that code, on every core."""

import multiprocessing
import pathlib
import sys
import zlib
from collections.abc import Iterator, Sequence
from typing import Any


def tokenize(line: str) -> list[int]:
    """Hashes each word's pieces of four letters into a vocabulary."""
    return [
        zlib.crc32(word[start : start + 4].encode()) % 32_000
        for word in line.lower().split()
        for start in range(0, len(word), 4)
    ]


def count_tokens(path: pathlib.Path) -> int:
    return sum(len(tokenize(line)) for line in path.read_text(encoding="utf-8").splitlines())


if __name__ == "__main__":
    with multiprocessing.Pool() as pool:
        print(sum(pool.imap_unordered(count_tokens, pathlib.Path(sys.argv[1]).iterdir())))
else:
    import numpy as np
    from tensorflow_datasets.core import features

    import shardwright

    class Tokens(shardwright.Builder):
        FEATURES = {"ids": features.Sequence(np.int64)}  # noqa: RUF012
        PROCESSES = True

        def items(self, root: str) -> list[Any]:
            return shardwright.find_files(root)

        @staticmethod
        def examples(item: Any, files: Sequence[Any]) -> Iterator[dict[str, Any]]:
            for line in files[0].lines():
                yield {"ids": tokenize(line)}
