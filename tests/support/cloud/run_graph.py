"""Runs a staged pipeline.pb on two workers of a pool, and prints its counters as JSON."""

import json
import pathlib
import sys

from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.portability.api import beam_runner_api_pb2
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from apache_beam.transforms.environments import ExternalEnvironment

graph = beam_runner_api_pb2.Pipeline.FromString(pathlib.Path(sys.argv[1]).read_bytes())
for environment in graph.components.environments.values():
    external = ExternalEnvironment(sys.argv[2], capabilities=environment.capabilities)
    environment.CopyFrom(external.to_runner_api(None))
runner = FnApiRunner()
runner._num_workers = 2
counters = runner.run_via_runner_api(graph, PipelineOptions([])).metrics().query()["counters"]
print(json.dumps({counter.key.metric.name: counter.committed for counter in counters}))
