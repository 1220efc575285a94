"""The text builder, and `split_at_lines`."""

import bz2
import gzip
import lzma
import random
import re

import pytest

import shardwright
from shardwright import BuildError, InputFile, UsageError
from shardwright.builders.text import Text
from shardwright.sources.base import load_all
from shardwright.sources.table import text_units
from shardwright.sources.text import TextOptions, text_source
from tests.support import samples

STORY = "One é.\nTwo.\n\n \nThree.\n"
UNITS = {
    "line": ["One é.", "Two.", "", " ", "Three."],
    "paragraph": ["One é.\nTwo.", "Three."],
    "file": [STORY],
}


def texts(path, **options):
    source = text_source(str(path), TextOptions(**options), None)
    return [row["text"] for row in load_all(source, source.list())]


def random_text(rng):
    ends = rng.choice([["\n", "\n", "\r\n", "\r"]] * 3 + [["\r"]])
    return "".join(rng.choices(["a", "é", "😀", " ", "\u2028", *ends], k=80))


def with_line_feeds(text):
    return text.replace("\r\n", "\n") if "\n" in text else text.replace("\r", "\n")


@pytest.mark.parametrize("unit", UNITS)
def test_files_as_people_save_them_give_the_same_examples(unit, tmp_path):
    files = {
        "a.txt": STORY.encode(),
        "b.txt": STORY.replace("\n", "\r\n").encode("utf-8-sig"),
        "c.md": STORY.encode("utf-16"),
        "d.txt.gz": gzip.compress(STORY.encode()),
        "e.bz2": bz2.compress(STORY.encode()),
        "year=1/f.txt.xz": lzma.compress(STORY.encode()),
    }
    others = {"README.md": b"About", "cover.jpg": samples.jpeg(), "index.csv": b"a\n1\n"}
    source = samples.write_files(tmp_path / "in", files | others)
    result = samples.build(source, tmp_path / "out", Text, unit=unit, num_shards=2)
    expected = [{"text": text, "filename": name} for name in files for text in UNITS[unit]]
    assert samples.examples(result) == expected
    assert result.notes == (
        "Skipped files that are not plain text: README.md, cover.jpg, index.csv.",
    )


@pytest.mark.parametrize("seed", range(30))
def test_a_block_ends_between_units(seed, tmp_path, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(text_units, "BLOCK_SIZE", rng.randint(1, 20))
    monkeypatch.setattr("shardwright.sources.table.text_file._READ_SIZE", rng.randint(1, 9))
    text = "x" + random_text(rng)
    (path := tmp_path / "t.txt").write_bytes(text.encode(rng.choice(["utf-8", "utf-16"])))
    clean = with_line_feeds(text)
    assert texts(path) == clean.removesuffix("\n").split("\n")
    assert texts(path, unit="file") == [clean]
    assert texts(path, unit="paragraph") == re.split(r"\n(?:[ \r]*\n)+", clean + "\n\n")[:-1]


def test_equal_texts_share_a_split_and_another_unit_is_another_dataset(tmp_path):
    lines = "".join(f"line {n}\n" for n in range(50)).encode()
    source = samples.write_files(tmp_path / "in", {"a.txt": lines, "b.txt": lines})
    result = samples.build(source, tmp_path / "out", Text, split_fractions="a=0.5,b=0.5")
    first, second = ({row["text"] for row in samples.examples(result, name)} for name in "ab")
    assert (len(first | second), first & second) == (50, set())
    samples.build(source / "a.txt", tmp_path / "one", Text)
    with pytest.raises(BuildError, match="--overwrite"):
        samples.build(source / "a.txt", tmp_path / "one", Text, unit="file")


def test_what_is_not_text_is_named(tmp_path, monkeypatch):
    (path := tmp_path / "t.txt").write_bytes("a\nb\né\n".encode("cp1252"))
    with pytest.raises(BuildError, match=r"t\.txt: line 3 is not utf-8.*--encoding"):
        texts(path)
    assert texts(path, encoding="cp1252") == ["a", "b", "é"]
    with pytest.raises(UsageError, match="unit"):
        TextOptions(unit="word")
    monkeypatch.setattr(text_units, "BLOCK_SIZE", 4)
    monkeypatch.setattr(text_units, "MAX_ROW", 16)
    for content, why in [(b"a\n" * 99, "it has a file of over"), (samples.jpeg(), "not text")]:
        path.write_bytes(content)
        [(_, reason)] = text_source(str(path), TextOptions(unit="file"), None).list().rejected
        assert why in reason


@pytest.mark.parametrize("seed", range(20))
def test_each_line_is_in_exactly_one_range(seed, tmp_path, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr("shardwright.storage.lines._READ_SIZE", rng.randint(1, 9))
    text = random_text(rng)
    data = text.encode(rng.choice(["utf-8", "utf-8-sig"]))
    (path := tmp_path / "t").write_bytes(rng.choice([data, gzip.compress(data)]))
    given = rng.choice([path, *shardwright.find_files(tmp_path)])
    parts = shardwright.split_at_lines(given, rng.randint(1, 30))
    assert len(parts) > 1 or "\n" not in text
    found = [line for part in parts for line in InputFile("", part).lines()]
    assert found == with_line_feeds(text).removesuffix("\n").split("\n")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize(
    ("text", "lines"),
    [
        ("un.\r encore\ndeux\r\ntrois\rquatre", ["un.\r encore", "deux", "trois\rquatre"]),
        ("a\rb\rc\rd\re\n", ["a\rb\rc\rd\re"]),
        ("上\rb\rc\r", ["上", "b", "c"]),
    ],
)
def test_a_return_ends_lines_only_where_no_line_feed_does(
    text, lines, encoding, tmp_path, monkeypatch
):
    monkeypatch.setattr(text_units, "BLOCK_SIZE", 2)
    (path := tmp_path / "t.txt").write_bytes(text.encode(encoding))
    assert texts(path) == lines
    parts = shardwright.split_at_lines(path, 2)
    assert [line for part in parts for line in InputFile("", part).lines(encoding)] == lines


def test_a_return_does_not_shift_the_line_of_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr(text_units, "BLOCK_SIZE", 2)
    (path := tmp_path / "t.txt").write_bytes(b"a\rb\nc\nd\r\xff\n")
    with pytest.raises(BuildError, match="line 3 is not utf-8"):
        texts(path)


def test_keys_and_credentials_are_skipped_and_named(tmp_path, monkeypatch):
    monkeypatch.setattr("shardwright.sources.text._MAX_NAMED_SECRETS", 99)
    key = "-----BEGIN OPENSSH " + "PRIVATE KEY-----\nAAAA\n"
    secret = {
        "id_rsa": b"AAAA",
        "credentials": b"me hunter2",
        "prod.env": b"A=1",
        "deploy": key.encode(),
        "key.txt": f"For the server:\r\n{key}".encode("utf-16"),
        "aws.txt": b"[default]\naws_access_key_id = AB\naws_secret_access_key = CD\n",
        "config.yaml": b"db:\n  user: me\n  password: hunter2\n",
        "account": b'{\n "type": "user",\n "refresh_token": "1//x"\n}\n',
        "settings": b"DATABASE_URL=postgres://me:hunter2@db/shop\n",
        "hub.txt": b"hf_" + b"a" * 30,
        "remotes": b"https://me:hunter2@example.com\n",
        "backup.gz": gzip.compress(key.encode()),
        "env.local": b"A=1\nOPENAI=sk-" + b"FAKE" * 6,
        "tok.txt": b"HF=hf_" + b"FAKE" * 6,
        "c.yaml": b"db:\n  password: fake  # prod\n",
        "settings.ini": b"[db]\npassword = fake pass phrase\n",
        "netrc.txt": b"machine h\n login u\n password fake\n",
        "client.json.bak": b'{"installed": {"client_id": "x", "client_secret": "FAKE"}}',
        "kaggle.json.bak": b'{"username":"u","key":"FAKE0123"}',
        "azure.txt": b"DefaultEndpointsProtocol=https;AccountName=x;AccountKey=FAKE==\n",
        "env.production": b"DB_PASS=fake\nDB_USER=me\n",
        "wandb.txt": b"WANDB_KEY=FAKE\n",
        "rclone.conf": b"[r]\ntype = sftp\npass = FAKE\n",
        "old/secrets.txt": b"db fake\n",
        "server.key": b"FAKE",
    }
    kept = {
        "token.txt": b"A token is a unit of text.\n" * 50,
        "trade-secret": b"An essay on trade secrets.\n" * 50,
        "news.env": b"climate text\n",
        "answers.key": b"1 a\n",
        "tags.txt": b"token: The\ntag: DT\n",
        "ssh.md": b'A key starts with\n"-----BEGIN RSA ' + b'PRIVATE KEY-----" and goes on.\n',
        "vocab.txt": b"the\nsk-learn-pipelines-guide\n",
        "secrets.txt": b"She kept her private key under the mat.\n",
        "play.txt": b"Who goes there?\nPassword: swordfish\nYou may pass.\n",
        "academic_credentials.txt": b"1: a\n2: b\n",
    }
    source = text_source(str(samples.write_files(tmp_path, secret | kept)), TextOptions(), None)
    listing = source.list()
    assert {row["filename"] for row in load_all(source, listing)} == set(kept)
    assert list(listing.notes) == [
        f"Skipped private keys and files of credentials: {', '.join(sorted(secret))}."
    ]


def test_a_long_zstandard_window_is_read(tmp_path):
    def frame(window_log):
        """The header states only the window, and the one block is stored as it is."""
        return b"\x28\xb5\x2f\xfd\0" + bytes([(window_log - 10) << 3]) + b"\x21\0\0a\nb\n"

    (path := tmp_path / "t.txt.zst").write_bytes(frame(31))
    assert texts(path) == ["a", "b"]
    path.write_bytes(frame(32))
    [(_, reason)] = text_source(str(path), TextOptions(), None).list().rejected
    assert "window of over 2 GB" in reason


def test_utf16_is_not_cut(tmp_path):
    (path := tmp_path / "t").write_bytes("上\n".encode("utf-16") * 9)
    assert len(shardwright.split_at_lines(path, 4)) == 1


def test_a_nul_affects_only_its_line(tmp_path):
    files = {"train.en": b"a\0b\nc\n", "train.fr": b"x\ny\n", "blob": b"ab\0\1\2"}
    assert texts(samples.write_files(tmp_path, files)) == ["a\0b", "c", "x", "y"]
