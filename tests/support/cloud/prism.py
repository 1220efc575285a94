"""Starts Prism, the runner that Beam's DirectRunner uses by default."""

from tests.support.cloud import programs, workers


def serve():
    """Returns a context manager that yields the job endpoint."""
    programs.require_private_network()
    port = workers.free_port()
    flags = ["--job_port", port, "--serve_http=false", "--log_level=warn"]
    return workers.serving([programs.path("prism"), *flags], port)
