"""The image and the output folder of a launch on the mock Dataflow."""

from shardwright.runners import versions

IMAGE = "--sdk_container_image=example.test/shardwright:py{Python}-beam{Beam}".format(
    **versions.installed()
)
OUT = "gs://bucket/out"
