import io
import math
import re

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

import shardwright
from shardwright import BadInputError, BuildError
from shardwright.builders.audio_folder import AudioFolder
from shardwright.builders.librilight import Librilight
from shardwright.builders.librispeech_flac import LibrispeechFlac
from shardwright.media.audio import clips, codec
from tests.support import samples
from tests.support.inputs import sidecar
from tests.support.samples import sound

BOTH = pytest.mark.parametrize("name", ["tfrecord", "avro"])
KINDS = ["FLAC", "WAV", "OGG", "MP3", "AIFF", "AU", "W64", "RF64", "NIST", "CAF"]


def by(key, result, split=None, **options):
    return {each[key]: each for each in samples.examples(result, split, **options)}


def without_length_header(mp3):
    return mp3[mp3.index(mp3[:2], mp3.index(b"Xing") + 4) :]


@BOTH
def test_every_kind_of_file_is_kept_with_its_true_figures(name, tmp_path):
    made = {
        "dog/a.flac": (16000, 1, "FLAC"),
        "dog/b.WAV": (44100, 2, "WAV"),
        "cat/c.ogg": (22050, 2, "OGG"),
        "cat/d.mp3": (48000, 1, "MP3"),
        "cat/no extension": (8000, 1, "FLAC"),
    }
    files = {path: sound(1, 1, *details) for path, details in made.items()}
    source = samples.write_files(tmp_path / "in", {**files, "README": b"x", "cat/._c.ogg": b"x"})
    result = samples.build(source, tmp_path, AudioFolder, config=name)
    stored, decoded = by("filename", result), by("filename", result, decode=True)
    for path, (rate, channels, _) in made.items():
        assert stored[path] == {
            "audio": files[path],
            "sample_rate": rate,
            "channels": channels,
            "num_samples": rate,
            "filename": path,
            "label": int(path.startswith("dog")),
        }
        expected = soundfile.read(source / path, dtype="float32")[0]
        assert np.array_equal(decoded[path]["audio"], expected)
    assert len(stored) == len(made)
    assert result.splits["train"]["bytes"] < 1.02 * sum(map(len, files.values()))
    tensors = next(iter(shardwright.open(result.path, decode=True).to_tf()))
    assert tuple(tensors["audio"].shape) == (int(tensors["num_samples"]), int(tensors["channels"]))
    if name == "tfrecord":
        assert {each["audio"] for each in samples.through_tfds(result)} == set(files.values())


def test_there_is_no_label_without_classes(tmp_path):
    source = samples.write_files(tmp_path / "in", {"train/a.wav": sound(), "test/b.wav": sound()})
    result = samples.build(source, tmp_path, AudioFolder)
    assert set(result.splits) == {"train", "test"}
    assert "label" not in samples.through_tfds(result)[0]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("full", [True, False], ids=["full", "header"])
def test_a_file_cut_anywhere_is_noticed(kind, full):
    whole = sound(seconds=2, channels=2, kind=kind)
    codec.check(whole, full)
    for share in (0.001, 0.3, 0.62, 0.99):
        with pytest.raises(BadInputError):
            codec.check(whole[: int(len(whole) * share)], full)


def flacs():
    """With each kind of subframe and of stereo, wasted bits, and codes too long for one look."""
    chance = np.random.default_rng(0)
    tone = np.sin(np.arange(9001) / 9) * 0.5
    spiky = tone * 0.001 + (np.arange(9001) % 997 == 0) * 0.9
    for wave in (tone, spiky, tone * 0, chance.uniform(-1, 1, 9001), np.round(tone * 8) / 8):
        for channels in ([wave], [wave, wave * 0.9], [wave * 0.1, wave], [wave, tone, wave]):
            for subtype, rate in (("PCM_S8", 8000), ("PCM_16", 11025), ("PCM_24", 96000)):
                out = io.BytesIO()
                soundfile.write(out, np.stack(channels, 1), rate, subtype, format="FLAC")
                yield out.getvalue()


def test_the_flac_fast_path_takes_sound_files_and_no_damaged_frame():
    fast_path, chance = codec.fast_path, np.random.default_rng(0)
    for whole in flacs():
        assert fast_path.check(whole)
        for _ in range(40):
            damaged = bytearray(whole)
            place = chance.integers(len(whole))
            damaged[place] ^= 1 << chance.integers(8)
            assert not fast_path.check(whole[:place])
            assert place < whole.index(b"\xff\xf8", 42) or not fast_path.check(damaged)


def test_an_mp3_that_does_not_state_its_length_is_measured():
    bare = without_length_header(sound(seconds=3, kind="MP3"))
    codec.check(bare, full=True)
    assert 48000 <= codec.describe_audio(bare).num_samples == len(codec.decode(bare)) < 51000
    with pytest.raises(BadInputError, match="truncated MP3"):
        codec.check(bare[:-50], full=True)
    codec.check(bare + b"TAG".ljust(128), full=True)
    with pytest.raises(BadInputError, match="frames break off"):
        codec.check(bare + b"junk" + bare, full=False)
    with pytest.raises(BadInputError, match="frames break off"):
        codec.check(bare[: bare.index(bare[:2], 4)], full=False)


def test_a_wav_written_to_a_pipe_is_sound():
    wav = bytearray(sound(kind="WAV"))
    wav[4:8] = wav[40:44] = b"\xff" * 4
    codec.check(bytes(wav), full=True)
    assert codec.describe_audio(bytes(wav)).num_samples == 8000


def test_broken_files_are_named_and_can_be_skipped(tmp_path):
    flipped = bytearray(sound())
    flipped[4000] ^= 4
    broken = {"cut.wav": sound(kind="WAV")[:-99], "flip.flac": flipped, "page.mp3": b"<html>"}
    source = samples.write_files(tmp_path / "in", {"good.flac": sound(), **broken})
    with pytest.raises(BuildError, match=r"in/(cut\.wav|flip\.flac|page\.mp3): "):
        samples.build(source, tmp_path, AudioFolder)
    skipped = dict(samples.build(source, tmp_path, AudioFolder, on_error="skip").skipped)
    assert skipped["cut.wav"] == "truncated WAV"
    assert "corrupt FLAC" in skipped["flip.flac"]
    assert "web page" in skipped["page.mp3"]


LIBRISPEECH = {
    "SPEAKERS.TXT": b"; A comment | with bars\r\n;ID |SEX| SUBSET |MINUTES| NAME\r\n"
    b"60   | M | train-clean-100 | 20.18 | |CBW|Simon\r\n7 | F | dev-clean | 8.0 | Ann\r\n",
    "README.TXT": b"",
    "train-clean-100/60/121/60-121-0000.flac": sound(0),
    "train-clean-100/60/121/60-121-0001.flac": sound(1),
    "train-clean-100/60/121/60-121.trans.txt": b"60-121-0000 IT'S  ONE\r\n60-121-0001 TWO\r\n\r\n",
    "dev-clean/7/9/7-9-0000.flac": sound(2),
    "dev-clean/7/9/7-9.trans.txt": b"\xef\xbb\xbf7-9-0000 THREE",
}


@BOTH
@pytest.mark.parametrize("packed", [False, True])
def test_librispeech(name, packed, tmp_path):
    wrapped = {f"LibriSpeech/{path}": data for path, data in LIBRISPEECH.items()}
    source = samples.write_files(tmp_path / "in", LIBRISPEECH)
    source = samples.archive(tmp_path / "all.tar.gz", wrapped) if packed else source
    result = samples.build(source, tmp_path, LibrispeechFlac, config=name)
    assert (set(result.splits), result.notes) == ({"dev-clean", "train-clean-100"}, ())
    assert by("id", result, "train-clean-100")["60-121-0000"] == {
        "id": "60-121-0000",
        "audio": sound(0),
        "sample_rate": 16000,
        "channels": 1,
        "num_samples": 8000,
        "text": "IT'S  ONE",
        "speaker_id": 60,
        "chapter_id": 121,
        "speaker_sex": "M",
        "speaker_name": "|CBW|Simon",
    }
    if name == "tfrecord":
        assert samples.through_tfds(result, "dev-clean")[0]["text"] == b"THREE"


def test_audio_with_no_transcript_and_the_reverse_are_named(tmp_path):
    source = samples.write_files(tmp_path / "in", LIBRISPEECH)
    chapter = source / "train-clean-100/60/121"
    (chapter / "60-121-0001.flac").rename(chapter / "60-121-0002.flac")
    with pytest.raises(BuildError, match=r"0002\.flac: it has no transcript.*\n.*0001 has a trans"):
        samples.build(source, tmp_path, LibrispeechFlac)
    assert len(samples.build(source, tmp_path, LibrispeechFlac, on_error="skip").skipped) == 2


def test_a_changed_transcript_is_a_change(tmp_path):
    source = samples.write_files(tmp_path / "in", LIBRISPEECH)
    samples.build(source, tmp_path, LibrispeechFlac)
    (source / "dev-clean/7/9/7-9.trans.txt").write_text("7-9-0000 FOUR")
    with pytest.raises(BuildError, match="--overwrite"):
        samples.build(source, tmp_path, LibrispeechFlac)


def test_real_speech(shared_data, tmp_path):
    files = samples.contents(shared_data / "librispeech")
    result = samples.build(shared_data / "librispeech", tmp_path, AudioFolder)
    assert {name: each["audio"] for name, each in by("filename", result).items()} == files
    assert result.splits["train"]["bytes"] < 1.02 * sum(map(len, files.values()))


@BOTH
def test_librilight(name, tmp_path):
    sidecars = {"a": sidecar(), "b": sidecar(13, math.nan, []), "c": sidecar(snr=None)}
    files = {f"small/7/tale/{key}.json": data for key, data in sidecars.items()}
    files |= {f"small/7/tale/{key}.flac": sound() for key in sidecars}
    result = samples.build(
        samples.write_files(tmp_path / "in", files), tmp_path, Librilight, config=name
    )
    found = by("id", result, "small")
    a, b = found["7/tale/a"], found["7/tale/b"]
    assert (a["audio"], a["speaker_id"], a["book_id"], a["snr"]) == (sound(), 7, 12, 5.1)
    assert (a["voice_activity"], b["voice_activity"], b["book_id"]) == ([[0.1, 0.3]], [], 13)
    assert math.isnan(b["snr"])
    if name == "tfrecord":
        stock = {each["id"].decode(): each for each in samples.through_tfds(result, "small")}
        assert [stock[key]["voice_activity"] for key in ("7/tale/a", "7/tale/b")] == [
            [[0.1, 0.3]],
            [],
        ]


def test_librilights_own_archives_are_its_subsets(tmp_path):
    for subset in ("small", "medium"):
        files = {f"{subset}/7/t/a.flac": sound(), f"{subset}/7/t/a.json": sidecar()}
        samples.archive(tmp_path / f"in/{subset}.tar", files)
    assert set(samples.build(tmp_path / "in", tmp_path, Librilight).splits) == {"small", "medium"}


def test_librilights_unpaired_and_broken_files_are_named(tmp_path):
    files = {f"s/7/t/{key}.flac": sound() for key in ("good", "alone", "torn", "odd")}
    files |= {"s/7/t/good.json": sidecar(), "s/7/t/mute.json": sidecar(), "s/7/t/torn.json": b"{"}
    files |= {"s/7/t/odd.json": sidecar(activity=[[2, 1]])}
    source = samples.write_files(tmp_path / "in", files)
    skipped = samples.build(source, tmp_path, Librilight, on_error="skip").skipped
    reasons = {source[6:]: reason for source, reason in skipped}
    assert reasons.keys() == {"alone.flac", "mute.json", "torn.flac", "odd.flac"}
    assert "torn.json is not valid JSON" in reasons["torn.flac"]
    assert "voice_activity" in reasons["odd.flac"]


@pytest.mark.parametrize("subtype", ["PCM_16", "PCM_24"])
def test_clips_hold_the_very_samples_of_the_speech(subtype, tmp_path):
    audio = sound(seconds=12, subtype=subtype)
    activity = [[0.5, 1], [2, 3.25], [4, 5], [6, 10.5], [11, 12.02]]
    files = {"s/7/t/a.flac": audio, "s/7/t/a.json": sidecar(activity=activity)}
    source = samples.write_files(tmp_path / "in", files)
    found = samples.examples(samples.build(source, tmp_path, Librilight, clip_seconds=3))
    assert [each["id"] for each in found] == [f"7/t/a_000{n}" for n in range(4)]
    assert [each["start_sample"] / 16000 for each in found] == [0.5, 4, 6, 11]
    assert [each["num_samples"] / 16000 for each in found] == [2.75, 1, 4.5, 1]
    assert found[0]["voice_activity"] == [[0, 0.5], [1.5, 2.75]]
    whole = soundfile.read(io.BytesIO(audio), dtype="int32")[0]
    for each in found:
        part = soundfile.read(io.BytesIO(each["audio"]), dtype="int32")[0]
        assert np.array_equal(part, whole[each["start_sample"] :][: each["num_samples"]])


@given(st.lists(st.tuples(st.integers(0, 90), st.integers(1, 9)), max_size=9), st.integers(1, 30))
def test_clips_cover_all_speech_once_and_fit_where_they_can(stretches, seconds):
    activity = [[start, start + length] for start, length in stretches]
    chosen = clips.choose_clips(activity, codec.AudioInfo(1, 1, 100), seconds)
    covered = [second for clip in chosen for second in range(clip.start, clip.stop)]
    speech = {second for start, stop in activity for second in range(start, stop)}
    assert len(covered) == len(set(covered))
    assert set(covered) >= (speech or set(range(100)))
    assert sum(len(clip.voice_activity) for clip in chosen) == len(activity)
    if len(speech) == sum(length for _, length in stretches):  # None overlap.
        assert all(c.stop - c.start <= seconds or len(c.voice_activity) == 1 for c in chosen)


ID3 = b"ID3\3\0\0\0\0\0\x0a" + bytes(10)


@pytest.mark.parametrize("kind", ["FLAC", "OGG", "MP3", "WAV"])
@pytest.mark.parametrize("full", [True, False], ids=["full", "header"])
def test_joined_files_are_not_taken_for_the_first_of_them(kind, full):
    between = b"TAG".ljust(128) + ID3 if kind == "MP3" else b""
    with pytest.raises(BadInputError, match=f"joined|corrupt {kind}"):
        codec.check(sound(1, kind=kind) + between + sound(2, kind=kind), full)


def test_joined_mp3s_that_state_no_length_are_one_recording_if_they_are_alike():
    bare = without_length_header(sound(seconds=2, kind="MP3"))
    joined = ID3 + bare + b"TAG".ljust(128) + ID3 + bare
    codec.check(joined, full=True)
    assert 64000 <= codec.describe_audio(joined).num_samples == len(codec.decode(joined))
    with pytest.raises(BadInputError, match="changes its sample rate"):
        codec.check(bare + without_length_header(sound(rate=22050, kind="MP3")), full=True)


def test_an_mp3_is_decoded_once_in_a_build(tmp_path, monkeypatch):
    counted, count = [], codec._count_samples
    monkeypatch.setattr(codec, "_count_samples", lambda file: counted.append(1) or count(file))
    files = {"a.mp3": without_length_header(sound(kind="MP3"))}
    samples.build(samples.write_files(tmp_path / "in", files), tmp_path, AudioFolder)
    assert len(counted) == 1


def test_a_damaged_or_missing_page_of_an_ogg_file_is_noticed():
    whole = sound(seconds=6, kind="OGG")
    pages = [found.start() for found in re.finditer(b"OggS", whole)]
    for start in pages[2:]:
        damaged = bytearray(whole)
        damaged[start + 400] ^= 4
        with pytest.raises(BadInputError, match="fails its checksum"):
            codec.check(bytes(damaged), full=True)
    with pytest.raises(BadInputError, match="a page is missing"):
        codec.check(whole[: pages[3]] + whole[pages[4] :], full=False)


def test_a_wav_that_goes_on_past_its_stated_length_is_named():
    wav = sound(kind="WAV")
    with pytest.raises(BadInputError, match="states 2,000 bytes of samples, but 14,000 more bytes"):
        codec.check(wav[:40] + (2000).to_bytes(4, "little") + wav[44:], full=False)
    for harmless in (b"note\0\x10\0\0" + b"x" * 4096, bytes(4096), b"TAG".ljust(128)):
        codec.check(wav + harmless, full=True)


@pytest.mark.parametrize("kind", ["FLAC", "MP3", "WAV"])
def test_id3_tags_in_front_make_no_difference(kind):
    tagged = 2 * ID3 + sound(kind=kind)
    codec.check(tagged, full=True)
    assert np.array_equal(codec.decode(tagged), codec.decode(sound(kind=kind)))


def test_a_flac_whose_damaged_tag_stops_the_decoder_is_noticed():
    damaged = bytearray(sound())
    damaged[damaged.index(b"\xff\xf8", 42) - 2] = 4  # The number of comments.
    with pytest.raises(BadInputError, match="corrupt FLAC"):
        codec.check(bytes(damaged), full=True)


def test_a_subset_that_is_there_twice_is_not_stored_twice(tmp_path):
    source = samples.write_files(tmp_path / "in", LIBRISPEECH)
    samples.write_files(source / "copy", LIBRISPEECH)
    with pytest.raises(BuildError, match=r"copy/dev-clean/.* and dev-clean/.* same recording"):
        samples.build(source, tmp_path, LibrispeechFlac)
