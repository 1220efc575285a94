import io

import av
import numpy as np
import pytest

from shardwright.media.audio import codec
from shardwright.media.video.codec import VideoCodec
from tests.support import movies


def with_latin_tags(data, container):
    """Copies a file's stream into one whose own title and whose stream's title are not UTF-8."""
    out = io.BytesIO()
    with av.open(io.BytesIO(data)) as given, av.open(out, "w", container) as made:
        stream = made.add_stream_from_template(given.streams[0])
        made.metadata["title"] = stream.metadata["title"] = "Cafe?"
        for packet in given.demux():
            if packet.size:
                packet.stream = stream
                made.mux(packet)
    assert b"Cafe?" in out.getvalue()
    return out.getvalue().replace(b"Cafe?", "Café?".encode("latin-1"))


@pytest.mark.parametrize("kind", ["mp4", "webm", "avi"])
def test_a_video_whose_tags_are_not_utf8_decodes(kind):
    data = with_latin_tags(movies.movie(5, kind), movies.KINDS[kind][0])
    assert list(map(movies.number_of, VideoCodec("video").decode(data))) == list(range(5))


@pytest.mark.parametrize(("container", "encoder"), [("ipod", "alac"), ("webm", "libopus")])
def test_a_recording_whose_tags_are_not_utf8_decodes(container, encoder):
    out = io.BytesIO()
    with av.open(out, "w", container) as file:
        stream = file.add_stream(encoder, 48000, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.ones((1, 9600), np.int16), "s16", "mono")
        frame.sample_rate, frame.pts = 48000, 0
        file.mux([*stream.encode(frame), *stream.encode(None)])
    assert len(codec.decode(with_latin_tags(out.getvalue(), container))) == 9600
