"""Starts the job servers of Flink and Spark, each with its engine embedded."""

from apache_beam.runners.portability.spark_runner import SPARK_JAR_JOB_SERVER_JVM_ARGS

from tests.support.cloud import programs, workers


def serve(engine, folder, *flags):
    """Returns a context manager that yields the job endpoint. The server logs to `folder`."""
    programs.require_private_network()
    jar, port = programs.path(f"{engine}-job-server"), workers.free_port()
    java = ["java", f"-Djava.io.tmpdir={folder}", *SPARK_JAR_JOB_SERVER_JVM_ARGS, "-jar", jar]
    ports = ["--job-port", port, "--artifact-port", 0, "--expansion-port", 0]
    command = [*java, *ports, "--artifacts-dir", folder / "artifacts", *flags]
    return workers.serving(command, port, log=folder / "job-server.log", cwd=folder)
