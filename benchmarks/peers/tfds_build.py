"""Runs stock `tfds build` with these arguments, without its search of TFDS's public bucket."""

from tensorflow_datasets.core.utils import gcs_utils
from tensorflow_datasets.scripts.cli import main

gcs_utils._is_gcs_disabled = True  # noqa: SLF001
main.launch_cli()
