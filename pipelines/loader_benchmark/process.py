"""Starts, pauses, measures and stops the process in which one loader runs."""

import contextlib
import json
import os
import pathlib
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Sequence
from multiprocessing import connection
from typing import Any

import psutil

from .catalog import ENVIRONMENT, SCRIPTS, Loader

_MIN_SAMPLE_INTERVAL = 0.1
# Reading a process's memory takes milliseconds. This keeps it to 2% of one core.
_INTERVAL_PER_SAMPLE_TIME = 50
_SECONDS_TO_EXIT = 10
_SECONDS_AFTER_A_SIGNAL = 3
_MAX_CAUSE_LENGTH = 400
# Ray adds about 90 bytes for its sockets, whose paths may have 107.
_MAX_TMPDIR_LENGTH = 16


class LoaderError(Exception):
    """`status` is "missing", "crashed", "timed out", "wrong output" or "no input"."""

    def __init__(self, status: str, cause: str) -> None:
        cause = " ".join(cause.split())
        if len(cause) > _MAX_CAUSE_LENGTH:  # Libraries wrap errors, so the first cause may be last.
            cause = f"{cause[: _MAX_CAUSE_LENGTH // 2]} ... {cause[-_MAX_CAUSE_LENGTH // 2 :]}"
        super().__init__(cause)
        self.status = status


class LoaderProcess:
    """The process runs only while it answers a request, so an idle loader slows no other."""

    def __init__(
        self, loader: Loader, cores: Sequence[int], time_limit: float, log: pathlib.Path
    ) -> None:
        self._loader, self._time_limit, self._log = loader, time_limit, log
        command = [loader.python, SCRIPTS / "serve.py", loader.script, loader.library, *cores]
        self._temporary = _temporary_folder()
        # TensorFlow's log and torchvision's warnings would bury the cause of a crash.
        quiet = {"TF_CPP_MIN_LOG_LEVEL": "2", "PYTHONWARNINGS": "ignore"}
        try:
            with log.open("wb") as output:
                self._process = subprocess.Popen(
                    list(map(str, command)),
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=output,
                    bufsize=0,
                    env={**quiet, **os.environ, **ENVIRONMENT, "TMPDIR": self._temporary},
                    # The group stays in our session, so the system ends it if we are killed.
                    process_group=0,
                )
        except OSError as error:
            os.rmdir(self._temporary)
            raise LoaderError("missing", f"cannot run {loader.python}: {error.strerror}") from error
        self._root = psutil.Process(self._process.pid)
        self._tree = {self._root}

    def request(self, action: str, **arguments: Any) -> dict[str, Any]:
        """Returns the reply, plus the "cpu_seconds" and "peak_bytes" of the whole process tree."""
        cpu_before = self._cpu_seconds()
        self._signal(signal.SIGCONT)
        self._send({"action": action, **arguments})
        line, peak = self._wait_for_line(action)
        self._signal(signal.SIGSTOP)
        try:
            reply = dict(json.loads(line))
        except (ValueError, TypeError):
            raise LoaderError("crashed", f"{self._loader.python} answered {line[:80]!r}") from None
        if reply.get("missing"):
            fix = "Pass --peer-python with an interpreter that has it; `make peers` makes one"
            raise LoaderError("missing", f"{reply['error']} in {self._loader.python}. {fix}")
        if "error" in reply:
            raise LoaderError("crashed", reply["error"])
        return {**reply, "cpu_seconds": self._cpu_seconds() - cpu_before, "peak_bytes": peak}

    def stop(self, gracefully: bool = True) -> None:
        """A graceful stop first gives the process time to exit by itself."""
        assert self._process.stdin is not None
        assert self._process.stdout is not None
        self._signal(signal.SIGCONT)
        self._process.stdin.close()
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(_SECONDS_TO_EXIT if gracefully else 0)
            # Python's resource tracker outlives this signal, and then removes the shared memory.
            self._signal(signal.SIGTERM)
            self._wait_for_exit()
        finally:
            self._signal(signal.SIGKILL)
            with contextlib.suppress(ProcessLookupError):  # The group is empty.
                os.killpg(self._process.pid, signal.SIGKILL)
            self._wait_for_exit()
            self._process.wait()
            self._process.stdout.close()
            shutil.rmtree(self._temporary, ignore_errors=True)

    def _wait_for_exit(self) -> None:
        deadline = time.monotonic() + _SECONDS_AFTER_A_SIGNAL
        while any(map(_is_alive, self._processes())) and time.monotonic() < deadline:
            time.sleep(0.01)

    def _send(self, request: dict[str, Any]) -> None:
        """Passes a file's name, since a long request would fill the pipe of a loader that hangs."""
        assert self._process.stdin is not None
        path = pathlib.Path(self._temporary, "request.json")
        path.write_text(json.dumps(request))
        try:
            self._process.stdin.write(os.fsencode(path) + b"\n")
        except BrokenPipeError:
            raise self._exit_error() from None

    def _wait_for_line(self, action: str) -> tuple[bytes, int]:
        assert self._process.stdout is not None
        deadline = time.monotonic() + self._time_limit
        line, peak, interval = b"", 0, _MIN_SAMPLE_INTERVAL
        while not line.endswith(b"\n"):
            left = deadline - time.monotonic()
            if left <= 0:
                step = "an epoch" if action == "epoch" else "starting"
                cause = f"{step} took over {self._time_limit:g} s; see --time-limit"
                raise LoaderError("timed out", cause)
            if connection.wait([self._process.stdout.fileno()], min(interval, left)):
                if not (more := self._process.stdout.read(1 << 16)):
                    raise self._exit_error()
                line += more
            elif self._process.poll() is not None:  # One of its children may hold the pipe open.
                raise self._exit_error()
            started = time.thread_time()
            peak = max(peak, sum(map(_memory, self._processes())))
            interval = max(
                _MIN_SAMPLE_INTERVAL, (time.thread_time() - started) * _INTERVAL_PER_SAMPLE_TIME
            )
        return line, peak

    def _exit_error(self) -> LoaderError:
        try:
            code = self._process.wait(_SECONDS_TO_EXIT)
        except subprocess.TimeoutExpired:
            return LoaderError("crashed", "it closed its output")
        how = f"signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exit status {code}"
        last_lines = self._log.read_text(errors="replace").strip().splitlines()[-2:]
        return LoaderError("crashed", " ".join([f"it ended with {how}.", *last_lines]))

    def _processes(self) -> set[psutil.Process]:
        """Remembers each process, since an orphan can no longer be found from the root."""
        with contextlib.suppress(psutil.NoSuchProcess):
            self._tree.update(self._root.children(recursive=True))
        self._tree = {process for process in self._tree if process.is_running()}
        return self._tree

    def _signal(self, number: signal.Signals) -> None:
        for process in self._processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def _cpu_seconds(self) -> float:
        total = 0.0
        for process in self._processes():
            with contextlib.suppress(psutil.NoSuchProcess):  # Then its parent has its time.
                total += sum(process.cpu_times()[:4])  # This includes children that have exited.
        return total


def _temporary_folder() -> str:
    is_long = len(os.fsencode(tempfile.gettempdir())) > _MAX_TMPDIR_LENGTH
    usable = is_long and os.access("/tmp", os.W_OK)
    return tempfile.mkdtemp(prefix="sw-", dir="/tmp" if usable else None)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _memory(process: psutil.Process) -> int:
    """Returns the bytes that no file backs. A shared page is divided among its processes.

    Mapped files are excluded, or the result would depend on which other loaders map the same
    libraries, and would count the page cache against those that map their data.
    """
    try:
        lines = pathlib.Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines()
    except (FileNotFoundError, ProcessLookupError):
        return 0  # It ended just now.
    sizes = {line.split()[0]: int(line.split()[1]) for line in lines[1:]}
    return 1024 * (sizes.get("Pss:", 0) - sizes.get("Pss_File:", 0))
