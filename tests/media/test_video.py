import io
import itertools
from fractions import Fraction

import av
import numpy as np
import pytest

from shardwright import BadInputError
from shardwright.media.video import clips, decode
from shardwright.media.video.codec import VideoCodec
from tests.support import movies, samples

CODEC = VideoCodec("video")


def numbers_at(data, rate):
    with decode.open_stream(io.BytesIO(data)) as stream:
        shown = list(decode.at_rate(stream, rate))
    assert all(movies.number_of(each.frame.to_ndarray(format="rgb24")) == each[0] for each in shown)
    return [each.number for each in shown for _ in range(each.times)]


@pytest.mark.parametrize("kind", movies.KINDS)
def test_every_clip_is_a_slice_of_the_whole_video(kind):
    whole = CODEC.decode(data := movies.movie(27, kind))
    assert list(map(movies.number_of, whole)) == list(range(27))
    for first, stride in itertools.product(range(27), (1, 4)):
        wanted = [min(first + n * stride, 26) for n in range(3)]
        numbers, frames = clips.read_frames(data, {27: wanted}.get, np.array)
        assert numbers == wanted
        assert np.array_equal(frames, whole[wanted])


def test_a_clip_decodes_only_from_its_keyframe():
    data = bytearray(movies.movie(27))
    with av.open(io.BytesIO(data)) as file:
        second = list(file.demux())[1]
    data[second.pos : second.pos + second.size] = b"\xff" * second.size
    assert clips.read_frames(bytes(data), lambda _: [20, 21], movies.number_of)[1] == [20, 21]
    with pytest.raises(BadInputError, match="truncated or corrupt MP4"):
        clips.read_frames(bytes(data), lambda _: [2], movies.number_of)


@pytest.mark.parametrize(("container", "first"), [("mp4", 3), ("matroska", 8)])
def test_a_video_that_was_cut_between_keyframes_has_only_its_shown_frames(container, first):
    """The MP4 hides its first frames with an edit list. The MKV lacks its first keyframe."""
    out = io.BytesIO()
    with av.open(io.BytesIO(movies.movie(20))) as whole, av.open(out, "w", container) as cut:
        stream = cut.add_stream_from_template(whole.streams.video[0])
        for packet in list(whole.demux())[container != "mp4" : -1]:
            shift = 3 * packet.duration * (container == "mp4")
            packet.pts, packet.dts, packet.stream = packet.pts - shift, packet.dts - shift, stream
            cut.mux(packet)
    assert list(map(movies.number_of, CODEC.decode(out.getvalue()))) == list(range(first, 20))
    ends = clips.read_frames(out.getvalue(), lambda count: [0, count - 1], movies.number_of)
    assert ends == ([0, 19 - first], [first, 19])


@pytest.mark.parametrize("kind", movies.KINDS)
def test_a_frame_rate_takes_the_frame_that_is_on_show(kind):
    data = movies.movie(12, kind, rate=30)
    assert numbers_at(data, None) == numbers_at(data, 30) == list(range(12))
    assert numbers_at(data, 10) == [0, 3, 6, 9]
    assert numbers_at(data, 12) == [0, 2, 5, 7, 10]
    assert numbers_at(data, 60) == sorted([*range(12)] * 2)
    assert numbers_at(data, 0.1) == [0]


def test_a_frame_rate_follows_uneven_times():
    data = movies.movie(6, "webm", rate=10, times=[0, 1, 2, 8, 9, 10])
    assert numbers_at(data, 5) == [0, 2, 2, 2, 3, 5]
    assert numbers_at(movies.movie(40, rate=Fraction(30000, 1001)), 29.97) == list(range(40))


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_rotation_and_mirroring_are_honored(turns, mirrored):
    data = movies.movie(3, turn=(90 * turns, mirrored))
    wanted = np.rot90(movies.picture(2), turns)[:, :: -1 if mirrored else 1]
    assert samples.distance(CODEC.decode(data)[2], wanted) < 3
    assert samples.distance(clips.read_frames(data, lambda _: [2], np.array)[1][0], wanted) < 3


@pytest.mark.parametrize(
    ("kind", "muxing"),
    [
        *((kind, {}) for kind in movies.KINDS if kind != "m2v"),
        ("mp4", {"movflags": "frag_keyframe+empty_moov"}),
        ("webm", {"live": "1"}),
    ],
)
def test_a_truncated_file_is_refused(kind, muxing):
    data = movies.movie(20, kind, **muxing)
    assert decode.count_frames(data) == decode.count_frames(data + bytes(40)) == 20
    for fraction in (0.1, 0.3, 0.5, 0.7, 0.9, 0.98):
        size = int(len(data) * fraction)
        if kind in ("mpg", "ts", "m2ts", "flv"):
            size -= 9  # Nothing shows that one of these was cut exactly between two packets.
        with pytest.raises(BadInputError, match="truncated"):
            decode.count_frames(data[:size])


@pytest.mark.parametrize("kind", movies.KINDS)
def test_random_damage_raises_no_other_error(kind):
    random, data, refused = np.random.default_rng(0), movies.movie(10, kind), 0
    for _ in range(60):
        at = random.integers(len(data) - 8)
        damaged = data[:at] + random.bytes(8) + data[at + 8 :]
        try:
            CODEC.measure(damaged)
            clips.read_frames(damaged, lambda count: [count - 1], np.shape)
            with decode.open_stream(io.BytesIO(damaged)) as stream:
                assert list(decode.at_rate(stream, 5))
        except BadInputError:
            refused += 1
    assert refused


def test_mpeg_video_that_ends_inside_a_frame_is_refused():
    data = movies.movie(20, "m2v")
    last_picture = data.rindex(b"\0\0\1\0")
    last_row = data.index(b"\0\0\1\3", last_picture)
    with pytest.raises(BadInputError, match="truncated or corrupt"):
        decode.count_frames(data[:last_row])


@pytest.mark.parametrize("kind", ["ts", "m2ts"])
def test_a_broadcast_may_begin_anywhere(kind):
    data = movies.movie(20, kind)
    late = data[1000:]
    assert list(map(movies.number_of, CODEC.decode(late))) == list(range(8, 20))


def test_a_transport_stream_that_lost_a_frame_is_refused():
    data = movies.movie(20, "ts")
    with av.open(io.BytesIO(data)) as file:
        lost = list(file.demux())[11].pos
    with pytest.raises(BadInputError, match="has errors"):
        decode.count_frames(data[:lost] + data[lost + 188 :])


def test_joined_transport_streams_play_in_turn_whatever_their_clocks_say():
    late, early = (movies.movie(4, "ts", times=range(t, t + 4)) for t in (900, 0))
    for data in (late + early, early + late):
        with decode.open_stream(io.BytesIO(data)) as stream:
            assert [each.times for each in decode.at_rate(stream, 10)] == [1] * 8
        assert clips.read_frames(data, lambda _: [3, 4], movies.number_of)[1] == [3, 0]


def only_sound():
    out = io.BytesIO()
    with av.open(io.BytesIO(samples.sound())) as flac, av.open(out, "w", "matroska") as file:
        stream = file.add_stream("flac", 16000, layout="mono")
        for frame in (*flac.decode(audio=0), None):
            file.mux(stream.encode(frame))
    return out.getvalue()


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "empty file"),
        (b"<html>", "a web page"),
        (b"#EXTM3U\n#EXTINF:1,\nother.mp4\n", "not video of a known kind"),
        (only_sound(), "no video stream; audio_folder reads its sound"),
        (movies.movie(2, "avi").replace(b"H264", b"ZZZZ"), "codec that PyAV cannot decode"),
    ],
    ids=range(5),
)
def test_what_is_not_a_video_is_named(data, reason):
    with pytest.raises(BadInputError, match=reason):
        decode.count_frames(data)
