"""Ray Data on images, TFRecords and Parquet, in a cluster of one node on loopback."""

import atexit
import functools
import os
import pathlib
import shutil
import site
import sys
import tempfile
from typing import Any

import numpy as np
import ray
import torch
from ray.data.datasource.partitioning import Partitioning

from .job import Epoch, Job
from .torch_tools import Transform

_OBJECT_STORE_BYTES = 1 << 30
_EXAMPLES_IN_A_BLOCK = 256


def load(job: Job) -> Epoch:
    start_on_loopback(job.workers)
    # Ray's workers cannot import these modules.
    for name in (__name__, Transform.__module__, Job.__module__):
        ray.cloudpickle.register_pickle_by_value(sys.modules[name])
    # A task has a fixed cost, and by default even a small dataset would be cut into 200.
    blocks = max(4 * job.workers, job.examples // _EXAMPLES_IN_A_BLOCK)
    options = {"shuffle": "files", "override_num_blocks": blocks}
    if job.loader == "ray-images":
        by_folder = Partitioning("dir", job.path, field_names=["label"], field_types={"label": int})
        rows = ray.data.read_images(job.path, mode="RGB", partitioning=by_folder, **options)
    elif job.loader == "ray-tfrecord":
        rows = ray.data.read_tfrecords(job.files, **options)
    else:
        rows = ray.data.read_parquet(job.files, **options)
    transform = functools.partial(_transform, Transform(job))
    batches = rows.map_batches(transform, batch_size=job.batch_size)
    return lambda: (
        (batch["image"], batch["label"])
        for batch in batches.iter_batches(batch_size=job.batch_size)
    )


def _transform(transform: Transform, batch: dict[str, Any]) -> dict[str, np.ndarray]:
    def one(image: Any) -> torch.Tensor:
        if isinstance(image, np.ndarray):
            return transform.of_pixels(torch.from_numpy(image).permute(2, 0, 1))
        return transform.of_bytes(image["bytes"] if isinstance(image, dict) else image)

    images = np.stack([one(image).numpy() for image in batch["image"]])
    return {"image": images, "label": batch["label"]}


def start_on_loopback(cores: int) -> None:
    """Needs the variables of catalog.ENVIRONMENT, which Ray reads as it is imported."""
    if ray.is_initialized():
        return
    # The job's scratch folder will not do, since the path of a socket must be short.
    home = tempfile.mkdtemp(prefix="ray-")
    atexit.register(shutil.rmtree, home, ignore_errors=True)
    # Even with usage reports off, Ray asks three clouds' metadata servers which one it is on,
    # unless it finds this file in the home folder.
    pathlib.Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
    os.environ.update(PYTHONUSERBASE=site.getuserbase(), HOME=home)
    ray.init(
        address="local",
        num_cpus=cores,
        num_gpus=0,
        resources={"TPU": 0},  # On finding a TPU it would ask Google's metadata server.
        object_store_memory=_OBJECT_STORE_BYTES,
        include_dashboard=False,
        log_to_driver=False,
        # Otherwise a timed epoch would pay for new workers to import PyTorch.
        _system_config={"kill_idle_workers_interval_ms": 0, "worker_niceness": 0},
        _node_ip_address="127.0.0.1",
        _temp_dir=home,
    )
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = False
    # The newer Parquet reader starts processes in each epoch, and gives a small dataset one task.
    context.use_datasource_v2 = False
