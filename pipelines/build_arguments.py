"""The options of `build`, which `preflight` and `schema` share. Imports nothing heavy."""

import argparse
from typing import Any

from shardwright import formats, settings


def add_to(build: argparse.ArgumentParser, needs_data_dir: bool = True) -> None:
    add = build.add_argument
    add(
        "builder",
        metavar="BUILDER",
        help="image_folder, audio_folder, librispeech_flac, librilight, video_sequences or table; "
        "a file; or a module",
    )
    source = add(
        "source", metavar="SOURCE", help="the input: a folder, a zip or tar file, or a table"
    )
    # A builder that only downloads is built with none. With nargs="?", it could not follow options.
    source.required = not needs_data_dir
    add("--data-dir", required=needs_data_dir, metavar="DIR", help="it goes in DIR/NAME/FORMAT")
    add("--format", choices=formats.NAMES, default="tfrecord", help="default: tfrecord")
    add("--overwrite", action="store_true", help="replace a finished dataset that differs")
    add("--repair", action="store_true", help="rebuild only a dataset's damaged shards")
    add("--dry-run", action="store_true", help="check and plan, but submit and write nothing")
    add("--no-throughput", action="store_true", help="stop after the commit")
    add("--workers", type=int, metavar="N", help="default: every core")
    known = len(build._actions)
    add_storage_options(build.add_argument_group("the dataset"))
    _add_selection(build.add_argument_group("what goes in").add_argument)
    _add_folders(build.add_argument_group("folders").add_argument)
    _add_images(build.add_argument_group("images").add_argument)
    _add_clips(build.add_argument_group("speech and video").add_argument)
    _add_tables(build.add_argument_group("tables").add_argument)
    build.set_defaults(builder_option_names=[action.dest for action in build._actions[known:]])


def builder_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """The options that were given and that the builder's constructor takes."""
    given = {name: getattr(arguments, name) for name in arguments.builder_option_names}
    return {name: value for name, value in given.items() if value is not None}


def add_storage_options(group: Any) -> None:
    codecs = "; ".join(f"{name}: {', '.join(formats.codecs(name))}" for name in formats.NAMES)
    group.add_argument("--name", help="the dataset's name")
    group.add_argument("--compression", metavar="CODEC", help=codecs)
    shards = group.add_mutually_exclusive_group()
    shards.add_argument("--num-shards", type=int, metavar="N", help="in each split")
    shards.add_argument("--shard-size", metavar="SIZE", help="at most (default: 128MB)")


def _add_selection(add: Any) -> None:
    add("--split-fractions", metavar="train=0.8,test=0.2", help="divide train by a stable hash")
    add("--max-examples-per-split", type=int, metavar="N", help="build a sample")
    add("--check", choices=settings.CHECKS, help="default: full, where media must decode")
    add(
        "--on-error",
        choices=settings.ERROR_POLICIES,
        help="default: fail; skip leaves out and records each bad input",
    )
    add("--max-skipped", metavar="SHARE", help="fail if skip leaves out more, such as 1%%")
    add("--item-timeout", type=float, metavar="S", help="for a stuck input (default: 600)")
    add("--schema", metavar="FILE", help="the features, as `shardwright schema` prints them")


def _add_folders(add: Any) -> None:
    add("--layout", metavar="classes|splits", help="what the top folders are (default: auto)")
    add("--labels-file", metavar="FILE", help="the classes in order, one a line")
    add("--label-pattern", metavar="REGEX", help="take the class from a (group) in file names")


def _add_images(add: Any) -> None:
    def switch(flag: str, text: str) -> None:
        add(flag, action="store_true", default=None, help=text)

    add("--short-side", type=int, metavar="PIXELS", help="shrink larger images to this")
    add("--quality", type=int, metavar="Q", help="re-encode every image as JPEG, 1 to 100")
    switch("--keep-orientation", "do not turn images upright by their EXIF tag")
    switch("--restart-markers", "store JPEGs so that a crop decodes only its own blocks")
    add("--keys", metavar="imagenet", help="store as image/encoded, image/class/label and so on")


def _add_clips(add: Any) -> None:
    add("--clip-seconds", type=float, metavar="S", help="cut Libri-Light at its pauses")
    add("--video-layout", metavar="video|sequence|frame|clip", help="a record (default: video)")
    add("--clip-length", type=int, metavar="FRAMES", help="store clips of this length")
    add("--clip-stride", type=int, metavar="FRAMES", help="default: the length")
    add("--last-clip", metavar="pad|drop", help="where frames run out (default: pad)")


def _add_tables(add: Any) -> None:
    add("--image-column", action="append", metavar="NAME", help="holds the paths of images")
    add("--audio-column", action="append", metavar="NAME", help="holds the paths of audio files")
    add("--label-column", action="append", metavar="NAME", help="holds classes")
    add("--media-root", metavar="DIR", help="where those paths start (default: beside the table)")
    add("--split-column", metavar="NAME", help="holds each row's split")
    add("--split-key", metavar="NAME", help="what --split-fractions hash (default: the whole row)")
    add("--encoding", metavar="NAME", help="default: UTF-8, or what the file's mark says")
    add("--delimiter", metavar="CHARACTER", help="such as ';' or tab (default: found)")
    add("--quote", metavar="CHARACTER", help='default: "; none if quotes are plain text')
    add("--escape", metavar="\\", help="a backslash escapes a quote, as Spark writes it")
    add("--decimal", metavar=".|,", help="the decimal mark; the other separates thousands")
    add("--skip-rows", type=int, metavar="N", help="lines above the header")
    add("--header", metavar="yes|no", help="whether the first row names the columns")
