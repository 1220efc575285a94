"""Monitors a Dataflow job: its link, its counters, and the root cause of its failure."""

import datetime
import functools
import logging
import re
import time
import urllib.parse
from typing import Any

from apache_beam.options.pipeline_options import GoogleCloudOptions

from shardwright import storage
from shardwright.errors import BuildError
from shardwright.util import terminal

_LOG = logging.getLogger(__name__)
_FIRST_POLL_SECONDS, _MAX_POLL_SECONDS = 0.5, 15
_LATE_ERROR_SECONDS = 50
_RETRY_SECONDS = 600
_TERMINAL_STATES = ("DONE", "FAILED", "CANCELLED", "DRAINED", "UPDATED", "FORGOTTEN")
# These messages say only that something else went wrong.
_SUMMARY = re.compile(
    r"^[^\n]*work item (was attempted|has failed)[^\n]*$|StoppedError", re.IGNORECASE
)


def job_name(dataset: str) -> str:
    """Returns a valid job name that is short enough to be a label's value too."""
    middle = re.sub(r"[^a-z0-9]+", "-", dataset.lower())[:35].strip("-")
    return f"shardwright-{middle}-{datetime.datetime.now(datetime.UTC):%Y%m%d-%H%M%S}"


def follow(result: Any, options: Any, record_path: str | None) -> None:
    """Waits for the job of `result`, unless only a template was written."""
    if not result.has_job:
        return
    if record_path:
        storage.write(record_path, f"{_job_flags(options)} {result.job_id()}".encode())
    client = _client(options)
    state = _watch(client, result.job_id(), options, record_path, is_new=True)
    if state != "DONE":
        # Dataflow can publish the reason half a minute after the state.
        deadline = time.monotonic() + _LATE_ERROR_SECONDS * (state == "FAILED")
        while not (cause := _first_error(client, result.job_id())) and time.monotonic() < deadline:
            time.sleep(1)
        raise BuildError(f"The Dataflow job ended as {state}" + (f": {cause}" if cause else ""))


def rejoin(options: Any | None, record_path: str) -> None:
    """Waits for the job recorded at `record_path`, if any, so that no shard is written twice."""
    try:
        home, _, job_id = storage.read(record_path).decode().rpartition(" ")
    except FileNotFoundError:
        return
    advice = f"If that job has ended, delete {record_path}."
    if options is None or _job_flags(options) != home:
        raise BuildError(
            f"The Dataflow job {job_id} was started on this dataset. Rerun with {home}. {advice}"
        )
    terminal.tell("An earlier launch left a job; waiting for it.")
    try:
        _watch(_client(options), job_id, options, record_path, is_new=False)
    except BuildError as error:
        raise BuildError(f"{error}\n{advice}") from error


def _job_flags(options: Any) -> str:
    cloud = options.view_as(GoogleCloudOptions)
    return f"--runner DataflowRunner --project {cloud.project} --region {cloud.region}"


def _client(options: Any) -> Any:
    # Lazy: this takes a second to import.
    from apache_beam.runners.dataflow.internal import apiclient

    return apiclient.DataflowApplicationClient(options)


def _retried(request: Any, *extra_errors: type[Exception]) -> Any:
    """Replaces Beam's retries, which give up on a 429 and wait minutes for a job that is gone."""
    from google.api_core import exceptions, retry

    errors: tuple[type[Exception], ...] = (exceptions.ServerError, *extra_errors)
    policy = retry.Retry(
        lambda error: retry.if_transient_error(error) or isinstance(error, errors),
        initial=_FIRST_POLL_SECONDS,
        timeout=_RETRY_SECONDS,
    )
    return policy(functools.partial(request.__wrapped__, request.__self__))


def _state(client: Any, job_id: str, is_new: bool) -> str:
    """A new job may not be visible yet. Dataflow forgets an old one a month after its end."""
    from google.api_core.exceptions import NotFound

    try:
        job = _retried(client.get_job, *[NotFound] * is_new)(job_id)
    except NotFound:
        return "FORGOTTEN"
    return job.current_state.name.removeprefix("JOB_STATE_")


def _watch(client: Any, job_id: str, options: Any, record_path: str | None, is_new: bool) -> str:
    """Reports until the job ends, and returns its last state."""
    from google.api_core.exceptions import GoogleAPIError

    cloud = options.view_as(GoogleCloudOptions)
    path = urllib.parse.quote(f"dataflow/jobs/{cloud.region}/{job_id}")
    query = urllib.parse.urlencode({"project": cloud.project})
    terminal.tell(f"Dataflow job: https://console.cloud.google.com/{path}?{query}")
    pause, shown = _FIRST_POLL_SECONDS, None
    try:
        while True:
            state = _state(client, job_id, is_new)
            counters = [] if state == "FORGOTTEN" else _counters(client, job_id)
            line = ", ".join([state.capitalize(), *counters])
            if line != shown:
                terminal.tell(shown := line)
            if state in _TERMINAL_STATES:
                break
            time.sleep(pause)
            pause = min(1.5 * pause, _MAX_POLL_SECONDS)
    except GoogleAPIError as error:
        raise BuildError(f"Cannot follow the Dataflow job {job_id}: {error}") from error
    except KeyboardInterrupt:
        terminal.tell(
            "The job continues. To cancel it: "
            f"gcloud dataflow jobs cancel {job_id} --region {cloud.region}"
        )
        raise
    if record_path:
        storage.get_filesystem(record_path).remove(record_path)
    return state


def _counters(client: Any, job_id: str) -> list[str]:
    from google.api_core.exceptions import GoogleAPIError

    try:
        metrics = client.get_job_metrics(job_id).metrics
    except GoogleAPIError as error:  # Counters are optional.
        _LOG.warning("Cannot read the job's counters: %s", error)
        return []
    counts: dict[str, int] = {}
    for metric in metrics:
        # Each has a committed value and a more recent tentative one.
        if metric.name.context.get("namespace") == "shardwright" and metric.scalar is not None:
            counts[metric.name.name] = max(counts.get(metric.name.name, 0), int(metric.scalar))
    return [f"{name} {count:,}" for name, count in sorted(counts.items())]


def _first_error(client: Any, job_id: str) -> str | None:
    list_messages = _retried(client.list_messages)
    messages, token = list_messages(job_id, minimum_importance="JOB_MESSAGE_ERROR")
    errors = list(messages)
    while token:
        messages, token = list_messages(
            job_id, page_token=token, minimum_importance="JOB_MESSAGE_ERROR"
        )
        errors += messages
    texts = [error.message_text.strip() for error in sorted(errors, key=lambda error: error.time)]
    first = next((text for text in texts if not _SUMMARY.search(text)), "")
    # A chain of tracebacks starts with its cause, whose message is its first unindented line.
    cause = re.search(r"Traceback \(most recent call last\):\n(?:\s.*\n)+(\S.*)", first)
    return cause[1] if cause else first or None
