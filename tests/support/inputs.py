"""A small input for each built-in builder, which has enough in it for three shards."""

import json

from tests.support import samples


def _librispeech():
    files = {f"a/1/2/1-2-{n}.flac": samples.sound(n, 0.1) for n in range(6)}
    return files | {"a/1/2/1-2.trans.txt": "".join(f"1-2-{n} WORD\n" for n in range(6)).encode()}


def _librilight():
    stated = {"speaker": "1", "book_meta": {"id": 2}, "snr": 1.5, "voice_activity": [[0, 0.05]]}
    files = {f"a/1/b/{n}.flac": samples.sound(n, 0.1) for n in range(6)}
    return files | {f"a/1/b/{n}.json": json.dumps(stated).encode() for n in range(6)}


def _jpeg(seed):
    return samples.jpeg(seed, (16, 16))


FILES = {
    "image_folder": lambda: {f"c{n % 2}/{n}.jpg": _jpeg(n) for n in range(6)},
    "audio_folder": lambda: {f"c{n % 2}/{n}.flac": samples.sound(n, 0.1) for n in range(6)},
    "librispeech_flac": _librispeech,
    "librilight": _librilight,
    "video_sequences": lambda: {f"v{n // 2}/{n}.jpg": _jpeg(n) for n in range(12)},
    "table": lambda: {f"{n}.csv": b"n,x\n%d,0.5\n%d,\n" % (n, n + 10) for n in range(3)},
}


def changed(files):
    """Sound files of the same names, the first with other content."""
    first, second = [name for name in files if name[-4:] == next(iter(files))[-4:]][:2]
    return files | {first: files[second]}


def sidecar(book="12", snr=5.1, activity=((0.1, 0.3),)):
    stated = {"speaker": "7", "book_meta": {"id": book}, "snr": snr, "voice_activity": activity}
    return json.dumps(stated).encode()
