"""Monitors a Dataflow job: its link, its counters, and the root cause of its failure."""

import contextlib
import datetime
import functools
import logging
import re
import time
import urllib.parse
from collections.abc import Iterator
from typing import Any

from apache_beam.options.pipeline_options import GoogleCloudOptions

from shardwright import storage
from shardwright.errors import BuildError
from shardwright.runners import portable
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
# How Dataflow and Compute Engine say that the project may have no more machines.
_QUOTA = re.compile(
    r"insufficient quota|project quota|QUOTA_EXCEEDED|QUOTA_FOR_\w+|Quota '\w+' exceeded"
)


def job_name(dataset: str) -> str:
    """Returns a valid job name that is short enough to be a label's value too."""
    middle = re.sub(r"[^a-z0-9]+", "-", dataset.lower())[:35].strip("-")
    return f"shardwright-{middle}-{datetime.datetime.now(datetime.UTC):%Y%m%d-%H%M%S}"


@contextlib.contextmanager
def explaining_refusals(options: Any) -> Iterator[None]:
    """Turns the service's refusal of a job that is submitted in the block into a BuildError."""
    from google.api_core.exceptions import GoogleAPICallError

    try:
        yield
    except GoogleAPICallError as error:
        reason = _with_quota_fix(error.message, options)
        raise BuildError(f"The job could not be submitted: {reason}") from error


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
        reason = f": {_with_quota_fix(cause, options)}" if cause else ""
        raise BuildError(f"The Dataflow job ended as {state}{reason}")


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
    known_quotas: set[str] = set()
    try:
        while True:
            state = _state(client, job_id, is_new)
            counters = [] if state == "FORGOTTEN" else _counters(client, job_id)
            line = ", ".join([state.capitalize(), *counters])
            if line != shown:
                terminal.tell(shown := line)
            for warning in _new_quota_warnings(client, job_id, state, known_quotas):
                terminal.tell(f"Dataflow warns: {_with_quota_fix(warning, options)}")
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
        storage.discard(record_path)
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


def _messages(client: Any, job_id: str, importance: str) -> list[Any]:
    """Returns the job's messages of that importance or more, with the oldest first."""
    list_messages = _retried(client.list_messages)
    messages, token = [], None
    while token != "":
        page, token = list_messages(job_id, page_token=token, minimum_importance=importance)
        messages += page
    return sorted(messages, key=lambda message: message.time)


def _new_quota_warnings(client: Any, job_id: str, state: str, known: set[str]) -> list[str]:
    """Returns a message for each quota that is not yet `known`, and adds it there.

    A job that gets too few machines does not fail. It runs slowly, or waits for an hour.
    """
    from google.api_core.exceptions import GoogleAPIError

    if state == "FORGOTTEN":
        return []
    try:
        messages = _messages(client, job_id, "JOB_MESSAGE_WARNING")
    except GoogleAPIError as error:  # The job does not depend on them.
        _LOG.warning("Cannot read the job's warnings: %s", error)
        return []
    warnings = []
    for message in messages:
        if state == "FAILED" and message.message_importance.name == "JOB_MESSAGE_ERROR":
            continue  # It is reported as the cause.
        quotas = set(_QUOTA.findall(message.message_text))
        if quotas - known:
            known.update(quotas)
            warnings.append(message.message_text.strip())
    return warnings


def _with_quota_fix(message: str, options: Any) -> str:
    if not _QUOTA.search(message):
        return message
    query = urllib.parse.urlencode({"project": options.view_as(GoogleCloudOptions).project})
    return (
        f"{message}\nFor fewer CPUs, lower --num_workers or pass a smaller --machine_type. For no "
        "addresses, pass --no_use_public_ips and a custom image. For less disk, lower "
        "--disk_size_gb. Or request more quota: "
        f"https://console.cloud.google.com/iam-admin/quotas?{query}"
    )


def _first_error(client: Any, job_id: str) -> str | None:
    errors = _messages(client, job_id, "JOB_MESSAGE_ERROR")
    texts = [error.message_text.strip() for error in errors]
    first = next((text for text in texts if not _SUMMARY.search(text)), "")
    return portable.root_cause(first) or None
