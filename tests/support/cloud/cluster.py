import apache_beam as beam
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

FLAGS = ["--temp_location=gs://bucket/temp", "--environment_type=LOOPBACK"]


class Cluster(beam.runners.PipelineRunner):
    """Is remote as far as the launcher knows, and counts what is downloaded while a job runs."""

    def __init__(self, server):
        self.server, self.jobs, self.downloaded = server, 0, 0

    def run_pipeline(self, pipeline, options):
        self.jobs, before = self.jobs + 1, self.server.downloaded
        try:
            return FnApiRunner().run_pipeline(pipeline, options)
        finally:
            self.downloaded += self.server.downloaded - before

    def default_environment(self, options):
        return FnApiRunner().default_environment(options)
