"""Finds, in seconds, what would make a remote job fail after minutes."""

import os
import pathlib
import re
import subprocess
import sys
import tempfile
import uuid
from collections.abc import Iterator
from typing import NamedTuple

from shardwright import storage
from shardwright.errors import BuildError, UsageError
from shardwright.runners import payload, versions
from shardwright.runners.runner import Runner
from shardwright.runners.user_code import UserCode
from shardwright.storage import retention

_NEEDED_BY_DATAFLOW = {
    "project": "PROJECT_ID",
    "region": "us-central1",
    "temp_location": "gs://BUCKET/temp",
}
_TO_READ = {"gs": "roles/storage.objectViewer", "s3": "s3:ListBucket and s3:GetObject"}
_TO_WRITE = {"gs": "roles/storage.objectAdmin", "s3": "s3:PutObject and s3:DeleteObject"}
_DEFAULT_SOURCE = (
    "/downloads/manual"  # It is TFDS's. A builder that only downloads leaves it empty.
)
_JOB_NAME = re.compile(r"[a-z]([-a-z0-9]{0,1022}[a-z0-9])?")
_UNPACK_SECONDS = 120
_UNPACK = """
import importlib.util, sys
if not importlib.util.find_spec("shardwright"):
    sys.path.append(sys.argv[1])
from shardwright.runners import payload
payload.unpack(sys.stdin.buffer.read())
"""


class Problem(NamedTuple):
    text: str  # It names the cause and the fix.
    is_usage: bool


def problems(
    runner: Runner, source: object, code: UserCode, read: str | None, write: str | None
) -> list[Problem]:
    """Checks a job that reads the folder `read` and writes in the folder `write`."""
    if read and read.endswith(_DEFAULT_SOURCE) and not storage.get_filesystem(read).has_files(read):
        read = None
    # Beam would name the same options again, and without the fix.
    usage = list(_option_problems(runner)) or runner.beam_errors()
    usage += _path_problems(runner, read, write)
    others = [*_storage_problems(runner, read, write), *code_problems(source, code)]
    return [Problem(text, text in usage) for text in (*usage, *others)]


def describe(found: list[Problem]) -> str:
    return "\n".join(["This job would not run on its workers:", *(f"- {p.text}" for p in found)])


def require_none(found: list[Problem]) -> None:
    if found:
        error = UsageError if any(problem.is_usage for problem in found) else BuildError
        raise error(describe(found))


def _option_problems(runner: Runner) -> Iterator[str]:
    if runner.is_dataflow:
        for name, example in _NEEDED_BY_DATAFLOW.items():
            if not runner.option(name):
                yield f"Dataflow needs --{name}. Add, for example, --{name} {example}"
        for name in ("temp_location", "staging_location"):
            if (path := runner.option(name)) and not re.match(r"gs://[^/]+/.", path):
                yield f"--{name} is {path}. Give a folder in a bucket: gs://BUCKET/FOLDER"
        if (name := runner.option("job_name")) and not _JOB_NAME.fullmatch(name):
            yield f"--job_name {name} is not valid. Use a-z, 0-9 and -, starting with a letter."
        if runner.needs_staging and runner.option("use_public_ips") is False:
            yield (
                "With --no_use_public_ips, workers cannot download Shardwright's dependencies. "
                "Build the image in docker/ and pass it as --sdk_container_image."
            )
    if runner.engine == "portable" and not runner.option("job_endpoint"):
        yield "PortableRunner needs --job_endpoint. Add the job server's HOST:PORT."
    for name in ("requirements_file", "setup_file"):
        if (path := runner.option(name)) and not os.path.isfile(path):
            yield f"--{name} {path} is not a file. Correct the path."
    for what, version in versions.of_image(runner.image or "").items():
        if version != versions.installed()[what]:
            yield (
                f"The image {runner.image} has {what} {version}, and this launcher has "
                f"{versions.installed()[what]}. Launch with {what} {version}, or rebuild the image."
            )


def _path_problems(runner: Runner, read: str | None, write: str | None) -> Iterator[str]:
    for path, fix in ((read, "Copy it to a bucket and give"), (write, "Give --data-dir as")):
        if path and runner.runs_in_containers and not storage.get_filesystem(path).remote:
            yield f"{path} is on this machine, where workers cannot reach it. {fix} a bucket path."


def _storage_problems(runner: Runner, read: str | None, write: str | None) -> Iterator[str]:
    try:
        if read and not (os.path.isfile(read) or _exists(read)):
            yield f"There is nothing at {read}. Correct the path."
    except OSError as error:
        rights = _TO_READ.get(str(read).partition(":")[0], "read access")
        yield f"Cannot read {error}. Check the bucket's name, and grant {rights}."
    staged = []
    if runner.is_dataflow:
        template_folder = (runner.option("template_location") or "").rpartition("/")[0]
        staged = [
            runner.option("temp_location"),
            runner.option("staging_location"),
            template_folder,
        ]
    for folder in dict.fromkeys(filter(None, (write, *staged))):
        if folder.startswith(("gs://", "s3://")):
            try:
                _try_writing(folder)
                if folder in staged and folder.startswith("gs://"):
                    yield from _bucket_problems(folder)
            except OSError as error:
                yield (
                    f"Cannot write in {folder} ({error}). Create the bucket, or grant "
                    f"{_TO_WRITE[folder.partition(':')[0]]} on it."
                )
        elif folder == write and not os.access(_nearest_existing(folder), os.W_OK):
            yield f"Cannot write in {folder}. Choose another --data-dir."


def _bucket_problems(folder: str) -> Iterator[str]:
    from shardwright.storage.gcs import GcsStorage  # Lazy: Google's client is slow to import.

    try:
        GcsStorage(fail_fast=True).look_up_bucket(folder)
    except PermissionError:
        yield (
            f"Beam must look up the bucket of {folder}, but access is denied. Grant "
            "storage.buckets.get, which roles/dataflow.admin has."
        )


def _exists(path: str) -> bool:
    files = storage.get_filesystem(path, fail_fast=True)
    if files.has_files(path):
        return True
    try:
        return files.remote and path.count("/") > 2 and files.open(path).size >= 0
    except FileNotFoundError:
        return False


def _try_writing(folder: str) -> None:
    files = storage.get_filesystem(folder, fail_fast=True)
    path = storage.join(folder, f".shardwright-preflight-{uuid.uuid4().hex}")
    with files.create(path) as write:
        write(b"")
    with retention.Discarding(files):
        files.remove(path)


def _nearest_existing(folder: str) -> pathlib.Path:
    path = pathlib.Path(folder)
    return next(each for each in (path, *path.parents) if each.exists())


def code_problems(source: object, code: UserCode) -> Iterator[str]:
    if source is None:
        return
    try:
        packed = payload.pack(source, code)
    except BuildError as error:
        yield str(error)
        return
    home = str(versions.package_folders()["shardwright"].parent)
    with tempfile.TemporaryDirectory() as empty:
        # -I hides the working folder and PYTHONPATH, as a worker would not have them.
        command = [sys.executable, "-I", "-c", _UNPACK, home]
        try:
            done = subprocess.run(
                command, input=packed, cwd=empty, capture_output=True, timeout=_UNPACK_SECONDS
            )
        except subprocess.TimeoutExpired:
            yield f"The builder's source took over {_UNPACK_SECONDS} s to load. Make it lighter."
            return
    if done.returncode:
        last_line = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        yield (
            f"The builder's source does not load in a clean interpreter: {last_line}. Install "
            "what it needs as a package, and keep this machine's files out of the source."
        )
