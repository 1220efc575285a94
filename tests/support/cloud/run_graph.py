"""Runs the Dataflow job whose staged files are in this folder, and prints its counters as JSON.

The arguments are a worker pool's address, and a runner's job endpoint. If that is empty, Beam's
in-process engine runs the graph on two workers.
"""

import json
import pathlib
import sys

from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.portability import common_urns
from apache_beam.portability.api import beam_runner_api_pb2 as model
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from apache_beam.runners.portability.portable_runner import PortableRunner
from apache_beam.transforms.environments import ExternalEnvironment


def read_graph(pool):
    """Replaces the image by the pool, and each staged file's URL by its copy here."""
    graph = model.Pipeline.FromString(pathlib.Path("pipeline.pb").read_bytes())
    external = ExternalEnvironment(pool).to_runner_api(None)
    for environment in graph.components.environments.values():
        environment.urn, environment.payload = external.urn, external.payload
        for artifact in environment.dependencies:
            staged = model.ArtifactUrlPayload.FromString(artifact.type_payload)
            path = pathlib.Path(staged.url.rpartition("/")[2]).resolve(strict=True)
            copy = model.ArtifactFilePayload(path=str(path), sha256=staged.sha256)
            artifact.type_urn = common_urns.artifact_types.FILE.urn
            artifact.type_payload = copy.SerializeToString()
    return graph


def run(graph, job_endpoint):
    if not job_endpoint:
        runner = FnApiRunner()
        runner._num_workers = 2
        return runner.run_via_runner_api(graph, PipelineOptions([]))
    given = json.loads(pathlib.Path("options.json").read_text())
    options = PipelineOptions([], **{**given, "job_endpoint": job_endpoint})
    return PortableRunner().run_portable_pipeline(graph, options)


result = run(read_graph(sys.argv[1]), sys.argv[2])
assert result.wait_until_finish() == "DONE"
counters = result.metrics().query()["counters"]
print(json.dumps({counter.key.metric.name: counter.committed for counter in counters}))
