"""A loader in a process of its own: started, asked, paused, measured and ended."""

import contextlib
import json
import os
import pathlib
import select
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Sequence
from typing import Any

import psutil

from .catalog import ENVIRONMENT, SCRIPTS, Loader

_MIN_SAMPLE_GAP = 0.1
# Reading a process's memory takes milliseconds. This keeps it to 2% of one core.
_GAP_TO_SAMPLE_TIME = 50
_SECONDS_TO_EXIT = 10
_SECONDS_AFTER_A_SIGNAL = 3
_LONGEST_CAUSE = 400
# Ray adds about 90 bytes for its sockets, whose paths may have 107.
_LONGEST_TMPDIR = 16


class LoaderError(Exception):
    """`status` is "missing", "crashed", "timed out", "wrong output" or "no input"."""

    def __init__(self, status: str, cause: str) -> None:
        cause = " ".join(cause.split())
        if len(cause) > _LONGEST_CAUSE:  # Libraries wrap errors, so the first cause may be last.
            cause = f"{cause[: _LONGEST_CAUSE // 2]} ... {cause[-_LONGEST_CAUSE // 2 :]}"
        super().__init__(cause)
        self.status = status


class LoaderProcess:
    """It runs only while it answers a request, so a waiting loader takes no time from another."""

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
                    # In our session, so that the system ends a paused group if we are killed.
                    process_group=0,
                )
        except OSError as error:
            os.rmdir(self._temporary)
            raise LoaderError("missing", f"cannot run {loader.python}: {error.strerror}") from error
        self._top = psutil.Process(self._process.pid)
        self._family = {self._top}

    def ask(self, do: str, **arguments: Any) -> dict[str, Any]:
        """The reply, with the "cpu_seconds" and "peak_bytes" of all processes meanwhile."""
        cpu_before = self._cpu_seconds()
        self._signal(signal.SIGCONT)
        self._send({"do": do, **arguments})
        line, peak = self._wait_for_line(do)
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

    def end(self, gently: bool = True) -> None:
        """A gentle end first lets it exit by itself."""
        assert self._process.stdin is not None
        assert self._process.stdout is not None
        self._signal(signal.SIGCONT)
        self._process.stdin.close()
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(_SECONDS_TO_EXIT if gently else 0)
            # Python's resource tracker outlives this signal, and then removes the shared memory.
            self._signal(signal.SIGTERM)
            self._wait_for_members()
        finally:
            self._signal(signal.SIGKILL)
            with contextlib.suppress(ProcessLookupError):  # The group is empty.
                os.killpg(self._process.pid, signal.SIGKILL)
            self._wait_for_members()
            self._process.wait()
            self._process.stdout.close()
            shutil.rmtree(self._temporary, ignore_errors=True)

    def _wait_for_members(self) -> None:
        deadline = time.monotonic() + _SECONDS_AFTER_A_SIGNAL
        while any(map(_is_alive, self._members())) and time.monotonic() < deadline:
            time.sleep(0.01)

    def _send(self, request: dict[str, Any]) -> None:
        """By a file, since a list of many paths would fill the pipe to a loader that hangs."""
        assert self._process.stdin is not None
        path = pathlib.Path(self._temporary, "request.json")
        path.write_text(json.dumps(request))
        try:
            self._process.stdin.write(os.fsencode(path) + b"\n")
        except BrokenPipeError:
            raise self._ended() from None

    def _wait_for_line(self, do: str) -> tuple[bytes, int]:
        assert self._process.stdout is not None
        deadline = time.monotonic() + self._time_limit
        line, peak, gap = b"", 0, _MIN_SAMPLE_GAP
        while not line.endswith(b"\n"):
            left = deadline - time.monotonic()
            if left <= 0:
                step = "an epoch" if do == "epoch" else "starting"
                cause = f"{step} took over {self._time_limit:g} s; see --time-limit"
                raise LoaderError("timed out", cause)
            if select.select([self._process.stdout], [], [], min(gap, left))[0]:
                if not (more := self._process.stdout.read(1 << 16)):
                    raise self._ended()
                line += more
            elif self._process.poll() is not None:  # A child of its may hold the pipe open.
                raise self._ended()
            started = time.thread_time()
            peak = max(peak, sum(map(_memory, self._members())))
            gap = max(_MIN_SAMPLE_GAP, (time.thread_time() - started) * _GAP_TO_SAMPLE_TIME)
        return line, peak

    def _ended(self) -> LoaderError:
        try:
            code = self._process.wait(_SECONDS_TO_EXIT)
        except subprocess.TimeoutExpired:
            return LoaderError("crashed", "it closed its output")
        how = f"signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exit status {code}"
        last_lines = self._log.read_text(errors="replace").strip().splitlines()[-2:]
        return LoaderError("crashed", " ".join([f"it ended with {how}.", *last_lines]))

    def _members(self) -> set[psutil.Process]:
        """Remembers them, since a child whose parent has died is no longer found from the top."""
        with contextlib.suppress(psutil.NoSuchProcess):
            self._family.update(self._top.children(recursive=True))
        self._family = {member for member in self._family if member.is_running()}
        return self._family

    def _signal(self, number: signal.Signals) -> None:
        for member in self._members():
            with contextlib.suppress(psutil.NoSuchProcess):
                member.send_signal(number)

    def _cpu_seconds(self) -> float:
        total = 0.0
        for member in self._members():
            with contextlib.suppress(psutil.NoSuchProcess):  # Then its parent has its time.
                total += sum(member.cpu_times()[:4])  # Its own, and its ended children's.
        return total


def _temporary_folder() -> str:
    is_long = len(os.fsencode(tempfile.gettempdir())) > _LONGEST_TMPDIR
    usable = is_long and os.access("/tmp", os.W_OK)
    return tempfile.mkdtemp(prefix="sw-", dir="/tmp" if usable else None)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _memory(process: psutil.Process) -> int:
    """Bytes that no file backs, with each shared page divided among its sharers.

    Mapped files are left out, or the figure would depend on which other loaders map the same
    libraries, and would count the page cache against those that map their data.
    """
    try:
        lines = pathlib.Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines()
    except (FileNotFoundError, ProcessLookupError):
        return 0  # It ended just now.
    sizes = {line.split()[0]: int(line.split()[1]) for line in lines[1:]}
    return 1024 * (sizes.get("Pss:", 0) - sizes.get("Pss_File:", 0))
