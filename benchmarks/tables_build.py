"""Builds four tables to TFRecord and to Avro, beside polars and tfx-bsl, in turns, as whole
processes. It needs `pip install --no-deps tfx-bsl`."""

import argparse
import compileall
import multiprocessing
import os
import pathlib
import shutil
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

from benchmarks import measure

PEERS = pathlib.Path(__file__).parent / "peers/table_writers.py"
FORMATS = ("tfrecord", "avro")
MAX_MB, MAX_TIMES_POLARS = 700, 3


def columns(scale: float) -> Any:
    """Returns the table of `benchmarks.builders`, which has a million rows."""
    import numpy as np
    import polars as pl

    random, rows = np.random.default_rng(0), round(1_000_000 * scale)
    cities = pl.Series(["Paris", "São Paulo", "Lagos", "Osaka", "Washington, D.C."])
    counts = pl.Series(random.integers(0, 100, rows))
    return pl.DataFrame(
        {
            "id": np.arange(rows),
            "user": random.integers(0, 2**40, rows),
            "price": random.random(rows) * 1000,
            "weight": random.normal(70, 10, rows).round(2),
            "count": counts.set(counts < 5, None),
            "city": cities[random.integers(0, len(cities), rows)],
            "paid": random.random(rows) < 0.5,
            "note": "order " + pl.Series(random.integers(0, 10**9, rows)).cast(pl.String),
        }
    )


def write_csv(path: pathlib.Path, scale: float) -> None:
    columns(scale).write_csv(path)


def write_parquet(path: pathlib.Path, scale: float) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    table = columns(scale).to_arrow()
    plain = [f.with_type(pa.string()) if f.name in ("city", "note") else f for f in table.schema]
    pq.write_table(table.cast(pa.schema(plain)), path)


def write_embeddings(path: pathlib.Path, scale: float) -> None:
    """100,000 rows of 768 floats, in row groups of 20,000."""
    import numpy as np
    import pyarrow as pa
    import pyarrow.parquet as pq

    random, rows = np.random.default_rng(0), round(100_000 * scale)
    schema = pa.schema({"id": pa.int64(), "embedding": pa.list_(pa.float32())})
    with pq.ParquetWriter(path, schema) as writer:
        for start in range(0, rows, 20_000):
            ids = np.arange(start, min(rows, start + 20_000))
            values = random.standard_normal(768 * len(ids), np.float32)
            lists = pa.ListArray.from_arrays(768 * np.arange(len(ids) + 1), values)
            writer.write_table(pa.table([ids, lists], schema=schema))


def write_text(path: pathlib.Path, scale: float) -> None:
    """200 MB in documents of about 1 kB, most of which hold an accent."""
    import numpy as np

    random = np.random.default_rng(0)
    letters = np.array(list("abcdefghijklmnopqrstuvwxyzé"))
    weights = np.append(np.full(26, 0.995 / 26), 0.005)
    words = ["".join(random.choice(letters, n, p=weights)) for n in random.integers(2, 10, 20_000)]
    lines = [" ".join(words[n] for n in row) for row in random.integers(0, 20_000, (50_000, 14))]
    with path.open("w", encoding="utf-8") as file:
        for number, row in enumerate(random.integers(0, 50_000, (round(200_000 * scale), 10))):
            text = "\\n".join(map(lines.__getitem__, row.tolist()))
            url = f"https://example.com/{number}"
            file.write(f'{{"id": {number}, "url": "{url}", "text": "{text}"}}\n')


WORKLOADS: dict[str, Callable[[pathlib.Path, float], None]] = {
    "columns.csv": write_csv,
    "columns.parquet": write_parquet,
    "embeddings.parquet": write_embeddings,
    "text.jsonl": write_text,
}


def make_input(name: str, options: argparse.Namespace) -> pathlib.Path:
    """Another process writes it, since a child inherits this one's peak of memory."""
    path = options.work.resolve() / f"tables-{options.scale:g}" / name
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with multiprocessing.Pool(1) as pool:
            pool.apply(WORKLOADS[name], (path.with_name("unfinished"), options.scale))
        path.with_name("unfinished").rename(path)
    with path.open("rb") as file:  # This warms the page cache.
        while file.read(1 << 24):
            pass
    return path


def compare(source: pathlib.Path, options: argparse.Namespace) -> None:
    out = source.with_name("out")
    build = [*measure.BUILD[:2], "table", source, "--data-dir", out, *measure.ONLY_WRITE]
    commands = {name: [*build, "--format", name] for name in FORMATS}
    commands |= {peer: [sys.executable, PEERS, peer, source, out] for peer in ("polars", "tfx-bsl")}
    runs: dict[str, list[measure.Run]] = {name: [] for name in commands}
    for _ in range(options.runs):
        for name, command in commands.items():
            shutil.rmtree(out, ignore_errors=True)
            os.sync()
            time.sleep(options.idle)
            runs[name].append(measure.run(command))
    shutil.rmtree(out)
    size = source.stat().st_size / 1e6
    print(f"\n| {source.name}, {size:,.0f} MB | Seconds | CPU seconds | Peak MB |")
    print("|---|---|---|---|")
    seconds, peaks = {}, {}
    for name, results in runs.items():
        wall, cpu, memory = zip(*results, strict=True)
        seconds[name], peaks[name] = statistics.median(wall), max(memory)
        label = f"Shardwright, {name}" if name in FORMATS else name
        figures = f"{measure.median_and_range(wall)} | {statistics.median(cpu):.1f}"
        print(f"| {label} | {figures} | {peaks[name]:,.0f} |")
    for name in FORMATS:
        case = f"{source.name} to {name}"
        for peer, limit in (("polars", MAX_TIMES_POLARS), ("tfx-bsl", 1)):
            ratio = seconds[name] / seconds[peer]
            measure.print_target(
                f"{case}: at most {limit}x the time of {peer}", ratio, ratio <= limit
            )
        measure.print_target(f"{case}: under {MAX_MB} MB", peaks[name], peaks[name] < MAX_MB)
    sys.stdout.flush()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--scale", type=float, default=5, help="5 gives 5,000,000 rows of columns")
    parser.add_argument("--idle", type=float, default=1, help="the seconds to wait before a run")
    parser.add_argument("--only", nargs="*", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--work", type=pathlib.Path, default=pathlib.Path("benchmarks/work"))
    options = parser.parse_args()
    # pip has compiled the peers. A checkout has no bytecode if PYTHONDONTWRITEBYTECODE is set.
    for package in ("src/shardwright", "builders", "pipelines"):
        compileall.compile_dir(PEERS.parents[2] / package, quiet=1)
    for name in options.only:
        compare(make_input(name, options), options)


if __name__ == "__main__":
    main()
