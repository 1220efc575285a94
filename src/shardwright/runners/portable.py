"""Runs a job through a job server, which is how Beam reaches Prism, Flink and Spark."""

import contextlib
import copy
import re
from collections.abc import Callable, Iterator
from typing import Any

import grpc
from apache_beam.options import pipeline_options as groups
from apache_beam.portability.api import beam_job_api_pb2
from apache_beam.runners.portability import flink_runner, spark_runner

from shardwright.errors import BuildError
from shardwright.util import concurrency

# Flink and Spark say only this if a worker fails before its first element.
_SILENT_WORKER = "No client connected within timeout"
_IDLE_WORKER_MILLISECONDS = 10_000
_flink_job_servers: dict[str, Any] = {}


class FlinkRunner(flink_runner.FlinkRunner):
    """Gives all jobs one job server, as Beam does for Spark. A build may be three jobs."""

    def default_job_server(self, options: groups.PipelineOptions) -> Any:
        server = super().default_job_server(options)
        flink = options.view_as(groups.FlinkRunnerOptions)
        if flink.flink_submit_uber_jar:
            return server
        return _flink_job_servers.setdefault(
            f"{flink} {options.view_as(groups.JobServerOptions)}", server
        )


def environment_type(engine: str, options: groups.PipelineOptions) -> str:
    """Returns how the workers are started, by the user's choice or by Beam's default."""
    portable = options.view_as(groups.PortableOptions)
    if portable.environment_type:
        return str(portable.environment_type)
    spark_master = options.view_as(groups.SparkRunnerOptions).spark_master_url
    is_embedded = {
        "prism": True,
        "flink": not has_flink_cluster(options),
        "spark": bool(re.match(spark_runner.LOCAL_MASTER_PATTERN, spark_master)),
    }
    return "LOOPBACK" if is_embedded.get(engine) else "DOCKER"


def has_flink_cluster(options: groups.PipelineOptions) -> bool:
    master = options.view_as(groups.FlinkRunnerOptions).flink_master
    return master not in flink_runner.MAGIC_HOST_NAMES


def keep_workers_between_stages(options: groups.PipelineOptions) -> None:
    """Spark would otherwise start Python again for each stage, which takes seconds every time."""
    if environment_type("spark", options) != "LOOPBACK":  # Threads start at once.
        options.view_as(groups.PortableOptions).environment_cache_millis = _IDLE_WORKER_MILLISECONDS


def flags_of_job_server(beam_runner: Any, options: groups.PipelineOptions) -> list[str] | None:
    """Returns the flags that only the job server knows, or None if it cannot be asked."""
    is_submitted_as_jar = (
        options.view_as(groups.FlinkRunnerOptions).flink_submit_uber_jar
        or options.view_as(groups.SparkRunnerOptions).spark_submit_uber_jar
    )
    if is_submitted_as_jar:
        return None
    with submitting(options):
        service = beam_runner.create_job_service(copy.deepcopy(options)).job_service
        described = service.DescribePipelineOptions(
            beam_job_api_pb2.DescribePipelineOptionsRequest()
        )
    return [f"--{option.name}" for option in described.options]


@contextlib.contextmanager
def submitting(options: groups.PipelineOptions) -> Iterator[None]:
    """Explains a failure to reach the job server, for which gRPC may have no words."""
    portable = options.view_as(groups.PortableOptions)
    try:
        yield
    except grpc.FutureTimeoutError as error:
        raise BuildError(
            f"No job server answered at {portable.job_endpoint} within "
            f"{portable.job_server_timeout} s. Check --job_endpoint."
        ) from error
    except grpc.RpcError as error:
        raise BuildError(f"The job server refused the job: {error.details()}") from error
    except (RuntimeError, FileNotFoundError) as error:
        raise BuildError(
            f"The job could not be submitted: {error}. With --verbose, a job server that Beam "
            "starts shows its log. Those of Flink and Spark need Java."
        ) from error


def wait(result: Any, check: Callable[[], None]) -> Any:
    """Returns the job's last state. If `check` raises, the job is cancelled to spare it retries."""

    def check_or_cancel() -> None:
        try:
            check()
        except BuildError as failure:
            try:
                result.cancel()
            except grpc.RpcError as error:
                failure.add_note(f"The job could not be cancelled: {error.details()}")
            raise

    try:
        return concurrency.interruptibly(result.wait_until_finish, check_or_cancel)
    except grpc.RpcError as error:
        raise BuildError(
            f"The job server was lost ({error.details()}). Run the command again to continue."
        ) from error
    except RuntimeError as error:
        raise BuildError(_explain(str(error))) from error


def root_cause(text: str) -> str:
    """Returns the message of the first traceback that does not merely quote another."""
    header = r"Traceback \(most recent call last\):\n"
    cause = re.search(rf"{header}(?:\s.*\n)+(?!.*{header})(\S.*)", text)
    return cause[1] if cause else text


def _explain(failure: str) -> str:
    if _SILENT_WORKER in failure:
        return (
            "The Beam job failed, since a worker could not load its code. The worker's log has the "
            "cause. It needs this version of Shardwright, and each package of the builder."
        )
    message = failure.partition("FAILED: ")[2] or failure
    cause = root_cause(message)
    if cause != message:
        return f"The Beam job failed: {cause}"
    without_java_frames = re.sub(r"\n\t(at |\.\.\. ).*", "", message)
    return (
        f"The Beam job failed: {without_java_frames}\n"
        "Once the runner works, run the command again to continue."
    )
