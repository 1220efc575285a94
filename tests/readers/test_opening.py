"""`shardwright.open` on a list of datasets."""

import pickle

import pytest

import shardwright
from shardwright import UsageError
from tests.support import samples


def built(folder, classes, first_seed=0, **options):
    names = [f"{name}/{number}.jpg" for name in classes for number in range(3)]
    files = {name: samples.jpeg(seed, (16, 16)) for seed, name in enumerate(names, first_seed)}
    source = samples.write_files(folder / "in", files)
    return samples.build(source, folder / "out", num_shards=2, **options).path


@pytest.mark.parametrize("other", [{}, {"compression": "gzip"}, {"config": "avro"}])
def test_every_reader_gives_the_examples_of_each_dataset_in_turn(other, tmp_path):
    paths = [built(tmp_path / "a", "ab"), built(tmp_path / "b", "abc", 20, **other)]
    paths.append(paths[0])
    wanted = [example for path in paths for example in shardwright.open(path)]
    images, labels = ([example[name] for example in wanted] for name in ("image", "label"))
    with shardwright.open(paths) as joined:
        assert list(joined) == wanted == [joined[n] for n in range(len(joined))]
        assert list(pickle.loads(pickle.dumps(joined))[4:9]) == wanted[4:9]
        assert joined.class_names == ["a", "b", "c"]
        assert [each for batch in joined.batches(4) for each in batch["image"]] == images
        assert sorted(e for b in joined.batches(4, shuffle=True) for e in b["image"]) == sorted(
            images
        )
        assert [example["image"].numpy() for example in joined.to_tf()] == images
        assert [each for batch in joined.to_tf(4) for each in batch["image"].numpy()] == images
        loader = shardwright.ImageLoader(joined, batch_size=7, size=8, workers=2)
        assert sorted(each for batch in loader for each in batch["label"]) == sorted(labels)
    assert len(shardwright.open(paths, "train[:2]", features=["label"])) == 6


def test_other_features_and_other_class_numbers_are_refused(tmp_path):
    first, second = built(tmp_path / "a", "ab"), built(tmp_path / "b", "bc")
    for paths, options, message in [
        ([first, second], {}, "number the classes of 'label' differently"),
        ([first, built(tmp_path / "c", "ab", keys="imagenet")], {}, "only one has the feature"),
        ([first], {"split": "test"}, f"{first}: Cannot select"),
        ([], {}, "empty"),
    ]:
        with pytest.raises(UsageError, match=message):
            shardwright.open(paths, **options)
    assert len(list(shardwright.open([first, second], features=["image"]).batches(5))) == 3
