"""Runs a program on several ranks, as `torchrun` does, on the CPU and on loopback."""

import contextlib
import os
import sys

from tests.support.cloud import workers

ENVIRONMENT = {
    "MASTER_ADDR": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "CUDA_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",
    "ACCELERATE_USE_CPU": "true",
    "HF_HUB_OFFLINE": "1",
    "TORCHELASTIC_RUN_ID": "test",
    "GROUP_RANK": "0",
}


def run(folder, program, world_size, status=0, **variables):
    """Returns what each rank has printed."""
    shared = {**os.environ, **ENVIRONMENT, **variables, "MASTER_PORT": str(workers.free_port())}
    shared |= dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(world_size))
    logs = [folder / f"rank-{rank}.log" for rank in range(world_size)]
    with contextlib.ExitStack() as stack:
        processes = []
        for rank, log in enumerate(logs):
            log.write_text("")
            env = shared | dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank))
            running = workers.running([sys.executable, program], log, cwd=folder, env=env)
            processes.append(stack.enter_context(running))
        statuses = [process.wait(600) for process in processes]
    printed = [log.read_text() for log in logs]
    assert statuses == [status] * world_size, "\n".join(text[-3000:] for text in printed)
    return printed
