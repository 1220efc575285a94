import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardwright.builders.audio_folder import AudioFolder
from shardwright.builders.table import Table
from shardwright.util import spilling
from tests.support import samples
from tests.support.samples import contents


@pytest.fixture(scope="module", autouse=True)
def small_chunks():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(spilling, "_CHUNK_SIZE", 3)
        patch.setattr(spilling, "_SORTED_AT_ONCE", 20)
        yield


bounds = st.none() | st.integers(-70, 70)


@given(st.integers(0, 60), st.lists(st.tuples(bounds, bounds, st.sampled_from([None, 2, -1]))))
def test_a_spilled_list_slices_as_a_list_does(size, slices):
    plain = [str(number) for number in range(size)]
    spilled = spilling.SpilledList(plain, weight=len)
    for each in slices[:3]:
        plain, spilled = plain[slice(*each)], spilled[slice(*each)]
    assert (list(spilled), len(spilled)) == (plain, len(plain))
    assert [spilled[n] for n in range(-len(plain), len(plain))] == plain * 2
    with pytest.raises(IndexError):
        spilled[len(plain)]


@given(st.permutations(range(90)), st.integers(0, 90))
def test_take_gives_the_entries_in_the_order_asked_for(order, count):
    entries, positions = [f"e{n}" for n in range(90)], np.array(order[:count], int)
    taken = spilling.take(spilling.SpilledList(entries), positions)
    assert list(taken) == spilling.take(entries, positions) == [entries[n] for n in order[:count]]


def test_only_a_long_list_is_spilled(monkeypatch):
    monkeypatch.setattr(spilling, "MAX_IN_MEMORY", 10)
    assert spilling.collect(range(9)) == list(range(9))
    for spilled in (spilling.collect(range(25)), spilling.collect(range(25), lambda _: 4)):
        assert isinstance(spilled, spilling.SpilledList)
        assert list(spilled) == list(range(25))


def test_threads_read_one_list_at_once():
    spilled, found = spilling.SpilledList(range(500)), []
    threads = [threading.Thread(target=lambda: found.append(list(spilled))) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert found == [list(range(500))] * 4


def images(folder, pets):
    return pets, None, {"num_shards": 3, "split_fractions": "train=0.7,val=0.3"}


def captioned(folder, pets):
    files = {f"{n:02}.jpg": samples.encoded(samples.picture(n)) for n in range(12)}
    samples.write_files(folder, files | {f"{n:02}.txt": b"a %d" % n for n in range(12)})
    return folder, None, {"max_examples_per_split": 9}


def sounds(folder, pets):
    samples.write_files(folder, {f"{'ab'[n % 2]}/{n}.wav": samples.sound(n) for n in range(8)})
    return folder, AudioFolder, {}


def tables(folder, pets):
    rows = [f"n,kind\n{''.join(f'{p}{n},k{n % 3}{chr(10)}' for n in range(40))}" for p in range(5)]
    samples.write_files(folder, {f"{n}.csv": text.encode() for n, text in enumerate(rows)})
    options = {"split_fractions": "train=0.7,test=0.3", "label_column": "kind", "num_shards": 3}
    return folder, Table, options


@pytest.mark.parametrize("make", [images, captioned, sounds, tables])
def test_a_spilled_listing_gives_the_same_bytes(make, pets, tmp_path, monkeypatch):
    source, builder, options = make(tmp_path / "in", pets)
    kind = [builder] if builder else []
    samples.build(source, tmp_path / "plain", *kind, **options)
    monkeypatch.setattr(spilling, "MAX_IN_MEMORY", 2)
    samples.build(source, tmp_path / "spilled", *kind, **options)
    assert contents(tmp_path / "spilled") == contents(tmp_path / "plain")
    assert samples.build(source, tmp_path / "plain", *kind, **options).shards_written == 0
