"""What we assume of Beam and TFDS beyond their documented behaviour."""

import threading

import apache_beam as beam
import pytest
import tensorflow_datasets as tfds
from apache_beam.runners.portability import prism_runner

from shardwright.runners.runner import Runner

MEETING = threading.Barrier(3, timeout=60)
ARRIVED = []


def meet(_):
    ARRIVED.append(MEETING.wait())


@pytest.mark.parametrize("flags", [[], ["--runner=DirectRunner"]])
def test_beams_in_memory_workers_run_side_by_side_with_no_prism(flags, monkeypatch, caplog):
    monkeypatch.setattr(prism_runner, "PrismRunner", None)
    ARRIVED.clear()
    spread = beam.Create([(n, n) for n in range(3)]) | beam.GroupByKey() | beam.Map(meet)
    Runner(flags, workers=3).run(spread, tasks=3, name="meeting")
    assert sorted(ARRIVED) == [0, 1, 2]
    assert "direct_num_workers" not in caplog.text


def test_tfds_passes_over_an_unfinished_build(tmp_path):
    (tmp_path / "1.0.0.unfinished").mkdir()
    assert tfds.core.utils.version.list_all_versions(tmp_path) == []


def test_tfds_has_no_avro_format():
    with pytest.raises(ValueError, match="avro"):
        tfds.core.FileFormat("avro")
