"""Records what a release does. Install it, and run `python -m tests.integration.release.record`.

The files that it wrote for an earlier release are never written again.
"""

import io
import json
import pathlib
import re
import shutil
import tempfile
import zipfile

import fastavro
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

import shardwright.builders
from tests.integration.release import cases
from tests.support import inputs, records, samples

OWN_BUILDER = b'''\
import numpy as np
import tensorflow_datasets as tfds

import shardwright

OFFSET = 10


class ReleaseLines(shardwright.Builder):
    """Lines of text."""

    FEATURES = {"text": tfds.features.Text(), "line": np.int64}

    def items(self, root):
        return shardwright.find_files(root, "*.txt")

    @staticmethod
    def examples(item, files):
        for number, text in enumerate(files[0].lines(), OFFSET):
            yield {"text": text, "line": number}
'''


def small_jpeg(seed, **options):
    return samples.jpeg(seed, (16, 12), **options)


def write_media(root):
    for name, files in inputs.FILES.items():
        samples.write_files(root / name, files())
    exif = Image.Exif()
    exif[0x0112] = 6
    picture = samples.picture(1, (16, 12))
    samples.write_files(
        root,
        {
            "awkward_images/a/turned.jpg": small_jpeg(0, exif=exif),
            "awkward_images/a/alpha.png": samples.encoded(picture.convert("RGBA"), "PNG"),
            "awkward_images/b/cmyk.jpg": samples.encoded(picture.convert("CMYK")),
            "awkward_images/b/plain.bmp": samples.encoded(picture, "BMP"),
            **{f"bad_images/c{n % 2}/{n}.jpg": small_jpeg(n) for n in range(4)},
            "bad_images/c0/cut.jpg": small_jpeg(9)[:-40],
            "bad_images/beside.jpg": small_jpeg(8),
            **{f"many_images/c{n % 2}/{n}.jpg": small_jpeg(n % 3) for n in range(30)},
            **{f"texts/{n}.txt": b"one %d\ntwo\n" % n for n in range(4)},
            "release_lines.py": OWN_BUILDER,
        },
    )
    sidecars = {"jpg": small_jpeg(1), "cls": b"1", "txt": b"A cat", "json": b'{"a": 1}'}
    for shard in range(2):
        members = {f"{shard}{n}.{end}": data for n in range(2) for end, data in sidecars.items()}
        samples.archive(root / f"shards/part-{shard}.tar", members)
    samples.archive(root / "photos.zip", inputs.FILES["image_folder"]())
    speech = inputs.FILES["librispeech_flac"]()
    speakers = {"SPEAKERS.TXT": b"; ID\n1 | F | a | 1.0 | A Reader\n"}
    samples.archive(root / "speech.tar.gz", speech | speakers)
    samples.write_files(root / "bad_speech", speech | {"a/1/2/1-2-9.flac": samples.sound(9, 0.1)})
    records.write(root / "sequences.tfrecord", [records.example(*records.video(n)) for n in (0, 1)])
    plain = [records.example({"n": n, "x": [0.5] * n, "s": b"row %d" % n}) for n in range(20)]
    records.write(root / "plain.tfrecord", plain)


def write_tables(root):
    rows = [
        {
            "id": n,
            "group": n % 23,
            "kind": ["ant", "bee", "émeu"][n % 3],
            "price": None if n % 7 == 0 else n / 4,
            "tags": [f"t{each}" for each in range(n % 3)],
        }
        for n in range(120)
    ]
    pq.write_table(pa.Table.from_pylist(rows), root / "rows.parquet", row_group_size=50)
    types = {"id": "long", "group": "int", "kind": "string", "price": ["null", "double"]}
    types["tags"] = {"type": "array", "items": "string"}
    fields = [{"name": name, "type": each} for name, each in types.items()]
    avro = io.BytesIO()
    fastavro.writer(avro, {"type": "record", "name": "Row", "fields": fields}, rows, "deflate", 500)
    lines = [
        f"{n},{r['group']},{r['kind']},{r['price'] or ''},00{n},2024-01-{n % 28 + 1:02}\n"
        for n, r in enumerate(rows)
    ]
    captions = [f"photos/{n}.jpg,k{n % 2},Photo {n}\n" for n in range(6)]
    samples.write_files(
        root,
        {
            "rows.avro": avro.getvalue(),
            "rows.jsonl": "".join(json.dumps(row) + "\n" for row in rows).encode(),
            "rows.csv": "".join(["id,group,kind,price,code,day\n", *lines]).encode(),
            "bad_rows.csv": b"a,b\n1,2\n3\n4,5\n6,7,8\n9,10\n",
            "captioned/captions.csv": "".join(["path,kind,caption\n", *captions]).encode(),
            **{f"captioned/photos/{n}.jpg": small_jpeg(n) for n in range(6)},
        },
    )


def main():
    with tempfile.TemporaryDirectory() as folder:
        root = pathlib.Path(folder)
        write_media(root / "inputs")
        write_tables(root / "inputs")
        cases.run("build image_folder image_folder --num-shards 2", root / "inputs", "stored")
        for name, command in cases.CASES.items():
            cases.run(command, root / "inputs", root / "datasets" / name)
        shutil.copytree(shardwright.builders.__path__[0], root / "builders")
        with zipfile.ZipFile(cases.ARCHIVE, "x", zipfile.ZIP_DEFLATED) as archive:
            for name, data in sorted(samples.contents(root).items()):
                if "__pycache__" not in name:
                    archive.writestr(name, data)
    objects = {name: cases.parameters(value) for name, value in cases.public_objects().items()}
    flags = {
        command: sorted(set(re.findall(r"(?m)^  (--[\w-]+)", cases.help_text(command))))
        for command in cases.COMMANDS
    }
    lines = [f" {json.dumps(k)}: {json.dumps(v)}" for k, v in (objects | {"flags": flags}).items()]
    cases.INTERFACE.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
