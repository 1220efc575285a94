"""A user's builder in three shapes. Its `filename` feature says where each example was made."""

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
