"""The Flex Template's entry: turns the parameters of metadata.json into `shardwright build`.

The service adds its own options, `--template_location` among them, and those go on to Beam.
"""

import argparse
import shlex
import sys

from shardwright.pipelines.cli import flex
from shardwright.runners import options


def main() -> int:
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--builder", default="image_folder")
    parser.add_argument("--source", required=True)
    parser.add_argument("--data_dir", required=True)
    parser.add_argument("--build_options", default="")
    given, beam_flags = parser.parse_known_args()
    # The service may add an option that this Beam does not know; the user cannot remove it.
    for flag in options.beam_parser().parse_known_args(beam_flags)[1]:
        print(f"Ignoring {flag}, which Beam does not know", file=sys.stderr)
        beam_flags.remove(flag)
    own_flags = ["--data-dir", given.data_dir, *shlex.split(given.build_options)]
    return flex.launch(["build", given.builder, given.source, *own_flags], beam_flags)


if __name__ == "__main__":
    sys.exit(main())
