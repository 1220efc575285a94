"""What the pages of the manual assume that their reader has.

The manuals of earlier releases run on these too, so keep the files that they name.
"""

import pathlib

from tests.support import inputs, movies, pages, records, samples, table_files

NEED_DALI = ("docs/dali.md", "docs/tutorials/video.md")
_READ_BUILT_PHOTOS = ("docs/dali.md", "docs/training.md")


def write(page, home, pets):
    """Writes the input files for a page, such as `docs/text.md`, to the folder `home`."""
    (home / "photos").symlink_to(pets)
    folders = {
        "sounds": "audio_folder",
        "LibriSpeech": "librispeech_flac",
        "libri-light": "librilight",
        "frames": "video_sequences",
    }
    for folder, builder in folders.items():
        samples.write_files(home / folder, inputs.FILES[builder]())
    records.write(home / "objectron/a", [records.example(*records.video(n)) for n in range(2)])
    records.write(home / "old.tfrecord", [records.example({"n": n}) for n in range(3)])
    files = {
        "orders.csv": b"zip,price\n" + b"".join(b"1%04d,1.5\n" % n for n in range(40)),
        "captions.csv": b"path,kind,caption\npairs/a.jpg,cat,A cat\n",
        "pairs/a.jpg": samples.jpeg(),
        "pairs/a.txt": b"A cat",
        "videos/jump/a.mp4": movies.movie(12),
        "videos/run/b.webm": movies.movie(5, "webm"),
        "train-0.avro": table_files.avro(
            {"features": {"type": "array", "items": "int"}, "label": ["int", "null"]},
            [{"features": [1], "label": None}],
        ),
        "texts/a.txt": b"one\ntwo\n",
    }
    samples.write_files(home, files)
    if page in _READ_BUILT_PHOTOS:
        samples.build(home / "photos", home / "datasets")
    if page == "docs/boxes.md":
        from tests.support import coco_scenes  # Late: it imports TensorFlow.

        coco_scenes.build(home / "datasets")
    if page == "docs/episodes.md":
        pages.run_page(pathlib.Path(__file__).parents[2] / "docs/tutorials/robots.md", home)


def dataflow_variables(dataflow):
    """Returns the environment variables that send a tutorial's job to the mock Dataflow."""
    return {
        "PROJECT": "my-project",
        "REGION": "europe-west4",
        "BUCKET": "gs://bucket",
        "BEAM_OPTIONS": f"--no_auth --dataflow_endpoint=http://localhost:{dataflow.server_port}",
    }
