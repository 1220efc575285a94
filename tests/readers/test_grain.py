"""`shardwright.open` as a source for real Grain, in a process of its own."""

from tests.support import rows, samples

PROGRAM = """
import itertools, shutil, sys
import grain
import shardwright

def loader(path, workers):
    source = shardwright.open(path)
    source[0]
    sampler = grain.samplers.IndexSampler(len(source), shuffle=True, seed=1, num_epochs=1)
    return iter(grain.DataLoader(data_source=source, sampler=sampler, worker_count=workers))

if __name__ == "__main__":
    from absl import flags
    flags.FLAGS.mark_as_parsed()
    for path, workers in zip(sys.argv[1:], [0, 2], strict=True):
        stored = sorted(shardwright.open(path), key=str)
        mapped = grain.MapDataset.source(shardwright.open(path)).shuffle(seed=0)
        assert sorted(mapped.to_iter_dataset(), key=str) == stored != list(mapped)
        assert next(iter(mapped.batch(8)))["number"].shape == (8,)

        first = loader(path, workers)
        taken = list(itertools.islice(first, 11))
        state, rest = first.get_state(), list(first)
        assert sorted(taken + rest, key=str) == stored
        resumed = loader(path if workers else shutil.copytree(path, f"{path}-copy"), workers)
        resumed.set_state(state)
        assert list(resumed) == rest
    assert not {"tensorflow", "tensorflow_datasets", "torch", "apache_beam"} & set(sys.modules)
    print("read", len(stored))
"""


def test_grain_maps_loads_in_workers_and_resumes_on_a_copy(tmp_path, gcs):
    local = rows.build(tmp_path, 40, config="tfrecord")
    remote = rows.build(tmp_path, 40, "gs://bucket/d", config="avro")
    (tmp_path / "train.py").write_text(PROGRAM)
    assert samples.run("python", tmp_path / "train.py", local, remote).stdout == "read 40\n"
