"""A user's builder in three shapes. Its `filename` feature says where each example was made."""

from wheel.wheelfile import WheelFile

from tests.support import samples

HELPERS = """
import sys

def place():
    return sys.prefix + " " + str("tensorflow" in sys.modules)
"""

BUILDER = """
import pathlib
import tensorflow_datasets as tfds
import shardwright
from shardwright.builders.image_folder import ImageFolderSource
{import_helpers}

# Read at import, from a file that only the launcher has.
TAG = pathlib.Path(__file__).with_name("tag.txt").read_text()

class Source(ImageFolderSource):
    def load(self, item, files):
        {import_late}
        for example in super().load(item, files):
            yield {{**example, "filename": {filename}}}

class Mine(shardwright.Builder):
    def source(self, root):
        return Source(root)

    def features(self, listing):
        label = tfds.features.ClassLabel(names=listing.class_names)
        return tfds.features.FeaturesDict(
            {{"image": tfds.features.Image(), "label": label, "filename": tfds.features.Text()}}
        )
"""

MAIN = """
import sys
source, data_dir, *flags = sys.argv[1:]
Mine(data_dir=data_dir, num_shards=4).build(source, beam_options=flags)
"""

STOCK = b"""
import apache_beam as beam
import numpy as np
import tensorflow_datasets as tfds

class Squares(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        features = {
            "text": tfds.features.Text(),
            "label": tfds.features.ClassLabel(names=["even", "odd"]),
            "values": tfds.features.Tensor(shape=(2,), dtype=np.float32),
            "image": tfds.features.Image(),
        }
        return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

    def _split_generators(self, dl_manager):
        return {"train": self._generate_examples()}

    def _generate_examples(self):
        return beam.Create(range(50)) | beam.Map(example)

def example(n):
    image = np.full((4, 4, 3), n, np.uint8)
    return n, {"text": str(n), "label": n % 2, "values": [n, n * n], "image": image}
"""

WHERE = "f'{TAG} {late.WORD} {helpers.place()}'"
SAME_ANYWHERE = "f'{TAG} {late.WORD} {item.key}'"


def write(folder, shape, filename=WHERE):
    """Returns the builder's file. `shape` is "file", "package" or "main"."""
    relative = "from . " if shape == "package" else ""
    text = BUILDER.format(
        import_helpers=f"{relative}import helpers",
        import_late=f"{relative}import late",
        filename=filename,
    )
    files = {"mine.py": text + MAIN * (shape == "main"), "helpers.py": HELPERS}
    files |= {"late.py": "WORD = 'late'", "tag.txt": "tagged"}
    if shape == "package":
        files["__init__.py"] = ""
    home = folder / "my_project"
    return samples.write_files(home, {k: v.encode() for k, v in files.items()}) / "mine.py"


def wheel(folder, name, version, code="", requires=()):
    """Returns a wheel that holds one module."""
    folder.mkdir(exist_ok=True)
    path, info = folder / f"{name}-{version}-py3-none-any.whl", f"{name}-{version}.dist-info"
    metadata = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    metadata += [f"Requires-Dist: {each}" for each in requires]
    with WheelFile(path, "w") as made:
        made.writestr(f"{name}.py", code)
        made.writestr(f"{info}/METADATA", "\n".join(metadata))
        made.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
    return path


def arguments(case, gcs, pets, folder):
    """Puts the input of one kind of build in the bucket, and returns the command's arguments."""
    if case == "stock":
        builder = samples.write_files(folder, {"squares.py": STOCK}) / "squares.py"
        given = [builder, f"--download-dir={folder}/downloads"]
    elif case == "table":
        gcs.put("in/rows.csv", b"n,word\n" + b"".join(b"%d,w%d\n" % (n, n) for n in range(500)))
        given = ["table", "gs://bucket/in", "--shuffle"]
    else:
        builder = write(folder, "package", SAME_ANYWHERE) if case == "own" else "image_folder"
        given = [builder, gcs.put_folder(pets, "in")]
    return ["build", *given, "--num-shards=3", "--no-throughput"]
