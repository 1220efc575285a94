"""A ledger records only hashes of a builder's code, and a build cleans one that holds its text."""

import json
import pathlib
import zipfile

import pytest

from shardwright import BuildError
from shardwright.pipelines import verify
from shardwright.writer import ledger
from tests.support import samples

TOKEN = "made-up-token-1234"
BUILDER = """
import numpy as np
import shardwright
import secrets_of_mine

class Sizes(shardwright.Builder):
    FEATURES = {"size": np.int64}

    def items(self, root):
        return shardwright.find_files(root)

    @staticmethod
    def examples(item, files):
        yield {"size": files[0].size}
"""


def build(folder, *flags, status=0):
    arguments = "build", "sizes.py", "source", "--data-dir", "data", "--no-throughput"
    return samples.run("shardwright", *arguments, *flags, cwd=folder, status=status)


def shows_token(folder):
    stored = b"".join(samples.contents(folder).values())
    return TOKEN.encode() in stored or TOKEN.encode().hex().encode() in stored


def put_text_in_ledger(dataset, texts):
    """Gives the ledger the header that the second release wrote."""
    path = pathlib.Path(dataset, ledger.FILE_NAME)
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    header = json.loads(members["header.json"])
    header["recipe"]["code"] = [text.encode().hex() for text in texts]
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in {**members, "header.json": json.dumps(header, sort_keys=True)}.items():
            archive.writestr(name, data)


def test_a_dataset_holds_no_text_of_its_builder_and_a_failing_rerun_removes_any(tmp_path):
    secret = f"TOKEN = {TOKEN!r}\n"
    files = {"sizes.py": BUILDER, "secrets_of_mine.py": secret, "source/a": "a"}
    samples.write_files(tmp_path, {name: text.encode() for name, text in files.items()})
    dataset = tmp_path / "data/sizes/tfrecord/1.0.0"
    build(tmp_path)
    assert not shows_token(dataset)
    assert verify.run(str(dataset)).ok

    put_text_in_ledger(dataset, [BUILDER, secret])
    assert "holds the text of the builder's source files" in verify.run(str(dataset)).problems[0]
    (tmp_path / "secrets_of_mine.py").write_text("TOKEN = None\n")
    assert "Removed the text" in build(tmp_path, status=1).stderr
    assert not shows_token(dataset)
    assert verify.run(str(dataset)).ok


@pytest.mark.parametrize("how", [{}, {"update": True}, {"repair": True}, {"version": "1.1.0"}])
@pytest.mark.parametrize("is_cut", [False, True])
def test_every_kind_of_build_cleans_every_version(pets, tmp_path, how, is_cut):
    dataset = samples.build(pets, tmp_path).path
    put_text_in_ledger(dataset, [TOKEN])
    if is_cut:
        path = pathlib.Path(dataset, ledger.FILE_NAME)
        path.write_bytes(path.read_bytes()[:-30])
    assert shows_token(tmp_path)
    assert not verify.run(dataset).ok
    (tmp_path / "empty").mkdir()
    with pytest.raises(BuildError, match="empty"):
        samples.ImageFolder(data_dir=tmp_path).build(tmp_path / "empty", progress=False, **how)
    assert not shows_token(tmp_path)
    assert pathlib.Path(dataset, ledger.FILE_NAME).exists() != is_cut
