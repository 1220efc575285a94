"""The cases of images, audio and video."""

from collections.abc import Iterator

from . import model
from .model import OUT, Case, Input, Program, Setting, build, built, generated, script


def cases(setting: Setting) -> Iterator[Case]:
    yield from _photos(setting)
    yield from _small_images(setting)
    yield from _speech(setting)
    yield from _video(setting)


def _tar(source: Input) -> Program:
    return Program(
        "`tar cf` and `sync`", ("sh", "-c", 'tar cf "$1" -C "$0" . && sync', source, OUT)
    )


def _writer(setting: Setting, name: str, function: str, source: Input) -> Program:
    return script(name, "shard_writers", function, source, OUT, python=setting.peer_python)


def _loader(name: str, function: str, *arguments: object) -> Program:
    return script(name, "media_loaders", function, *arguments, times_itself=True)


def _image_loader(input_name: str, source: Input, size: int, most_times: float | None) -> Case:
    dataset = built("image_folder", source)
    ours = _loader("ImageLoader", "image_loader", dataset, size)
    return Case(input_name, ours, [_loader("tuned tf.data", "tf_data", dataset, size)], most_times)


def _photos(setting: Setting) -> Iterator[Case]:
    count = setting.count(20_000)
    name, source = f"{count:,} JPEGs", generated("photos", count, setting.photos)
    full, header = build("image_folder", source), build("image_folder", source, "--check=header")
    yield Case(name, full, [_tar(source)], 2.5, 600)
    yield Case(name, header, [_tar(source)], 1.6, 600)
    writers = {"Lance": "lance", "WebDataset": "webdataset", "MosaicML": "mosaicml"}
    yield Case(name, header, [_writer(setting, *each, source) for each in writers.items()])
    for file_format in ("avro", "array_record"):
        yield Case(name, build("image_folder", source, f"--format={file_format}"), [full])

    count = setting.count(10_000)
    name, source = f"{count:,} JPEGs", generated("photos", count, setting.photos)
    pillow = script("Pillow on every core", "shard_writers", "pillow", source, OUT)
    yield Case(name, build("image_folder", source, "--short-side=256"), [pillow], 0.5)
    yield from model.jobs_on_a_dataset(name, "image_folder", source, "avro", "mds", most_times={})
    yield _image_loader(name, source, 224, None)


def _small_images(setting: Setting) -> Iterator[Case]:
    count = setting.count(100_000)
    name, source = f"{count:,} small PNGs", generated("small_pngs", count, setting.photos)
    plain = build("image_folder", source)
    yield Case(name, plain, [_writer(setting, "Lance", "lance", source)], 2)
    yield _image_loader(name, source, 32, 2 / 3)
    yield from model.jobs_on_a_dataset(name, "image_folder", source, "parquet", most_times={})
    archive = generated("tar_of_small_pngs", count, setting.photos, suffix=".tar")
    yield Case(name, build("image_folder", archive, name="build from a tar file"), [plain])

    count = setting.count(50_000)
    name, source = (
        f"{count:,} JPEGs with captions",
        generated("labelled_jpegs", count, setting.photos),
    )
    yield Case(name, build("image_folder", source), [_writer(setting, "Lance", "lance", source)])
    yield _image_loader(name, source, 64, None)


def _speech(setting: Setting) -> Iterator[Case]:
    megabytes = setting.count(1_000)
    name, source = f"{megabytes:,} MB of FLAC", generated("speech", megabytes, setting.speech)
    builder = "librispeech_flac"
    yield Case(name, build(builder, source), [_tar(source)], most_mb=1_000)
    dataset = built(builder, source)
    yield Case(name, model.shardwright("verify", "verify", dataset), [build(builder, source)])
    for title, seconds in [("AudioLoader", 0), ("AudioLoader on windows", 1)]:
        peer = _loader("soundfile on threads", "soundfile_threads", source, seconds)
        yield Case(name, _loader(title, "audio_loader", dataset, seconds), [peer])


def _video(setting: Setting) -> Iterator[Case]:
    count = setting.count(48)
    name, source = f"{count} videos", generated("videos", count, setting.photos)
    frames = script("PyAV on every core", "shard_writers", "pyav", source, OUT)
    yield Case(name, build("video_sequences", source), [frames])
    peer = _loader("PyAV on threads", "pyav_threads", source)
    for stored, flags in [("frames", ()), ("files", ("--video-layout=file",))]:
        dataset = built("video_sequences", source, "tfrecord", *flags)
        yield Case(name, _loader(f"VideoLoader on {stored}", "video_loader", dataset), [peer])
