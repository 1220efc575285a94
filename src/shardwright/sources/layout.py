"""Infers the split and the class of each example from its folder.

These are the rules, in order. docs/folders.md has them as a table.

1. An archive counts as extracted in place. Its name can give a split or a class.
   `formats.file_sets` applies this rule, since files of records follow it too.
2. A folder that wraps everything else is ignored.
3. The top folders are splits if their names say so, or if they share subfolders. If their
   subfolders are named for splits, they are classes. Otherwise they are the classes of `train`.
4. In a split, a lone folder that only names the content or repeats the split is ignored. The next
   folders are the classes.
5. Numbered folders of files that have sidecars are shards, and are ignored.

A rule that has to guess adds a warning, which names the `--layout` that states the other reading.
"""

import collections
import dataclasses
import itertools
import re
from collections.abc import Collection, Iterable, Mapping

from shardwright.errors import BuildError, UsageError
from shardwright.schema.splits import (
    CONTENT_WORD,
    DEFAULT_SPLIT,
    SPLIT_WORD,
    are_splits,
    is_content,
    is_split_name,
    named_alike,
    split_word,
)
from shardwright.util.terminal import sample_names

Parts = tuple[str, ...]  # The names in the path of a folder.

_HAS_SPLIT_WORD = re.compile(rf"(.*[_-])?{SPLIT_WORD}\d*([_-].*)?", re.IGNORECASE)
_SHARD_NAME = re.compile(
    rf"0\d\d+|(shard|part|chunk|batch|fold|{CONTENT_WORD})[-_ ]?\d+", re.IGNORECASE
)
_ANNOTATION_NAME = re.compile(r"(mask|label|annotation|segmentation|depth)s?|gt", re.IGNORECASE)
_LEVELS = ("split", "class", "_")


@dataclasses.dataclass(frozen=True)
class Layout:
    """Says which folder of a path is the split, and which is the class. The top level is 0.

    Attributes:
      wrapper: the folders that every example must be in.
      split_level: None if everything is in `train`.
      class_level: None if there are no classes.
      class_levels: the level of the classes in each split that has a level of its own.
    """

    wrapper: Parts = ()
    split_level: int | None = None
    class_level: int | None = None
    class_levels: Mapping[str, int] = dataclasses.field(default_factory=dict)
    warnings: tuple[str, ...] = ()

    def place(self, folder: str) -> tuple[str | None, str | None]:
        """Returns the split and the class of an example in `folder`. Either can be None."""
        parts = _parts(folder)
        if parts[: len(self.wrapper)] != self.wrapper:
            return None, None
        split: str | None = DEFAULT_SPLIT
        if self.split_level is not None:
            split = _split_name(_at(parts, self.split_level) or "") or None
        return split, _at(parts, self.class_levels.get(split or "", self.class_level))

    def split_folder(self, folder: str) -> str | None:
        """Returns the start of the path, up to the folder at the level of the splits."""
        if self.split_level is None or not self.place(folder)[0]:
            return None
        return "/".join(_parts(folder)[: self.split_level + 1])


def check_layout(text: str) -> None:
    levels = text.split("/")
    is_repeated = levels.count("split") > 1 or levels.count("class") > 1
    is_pattern = set(levels) <= set(_LEVELS) and not is_repeated
    if not is_pattern and text not in ("auto", "classes", "splits", "flat"):
        raise UsageError(
            "layout must be one of auto, classes, splits, flat, or the levels of the folders, as "
            f"in split/_/class; got {text!r}"
        )


def find_layout(
    folders: Collection[str], wanted: str = "auto", has_sidecars: bool = False
) -> Layout:
    """Returns the layout of `folders`, which are the ones that directly hold examples."""
    paths = set(map(_parts, folders))
    if wanted == "auto":
        layout = _infer(paths)
        layout = _without_shards(layout, folders) if has_sidecars else layout
    elif wanted == "splits":
        layout = _with_splits(paths, ())
    else:
        levels = {name: n for n, name in enumerate(wanted.replace("classes", "class").split("/"))}
        layout = Layout((), levels.get("split"), levels.get("class"))
    if layout.split_level is not None:
        _require_distinct({_at(path, layout.split_level) or "" for path in paths})
    return layout


def class_warnings(classes: Mapping[str, Collection[str]], are_folders: bool) -> list[str]:
    """Returns warnings about the classes of each split, where they may be something else."""
    classes = {split: names for split, names in classes.items() if names}
    every = {name for names in classes.values() for name in names}
    found = []
    single = [f"{split} ({min(names)})" for split, names in classes.items() if len(names) == 1]
    if single:
        found.append(f"These splits have only one class: {sample_names(single)}.")
    trained = {n for split, names in classes.items() if split.startswith("tra") for n in names}
    apart = [split for split, names in classes.items() if trained.isdisjoint(names)]
    if trained and apart:
        names = sample_names({name for split in apart for name in classes[split]})
        found.append(f"No class of {sample_names(apart)} is in train. Check these: {names}.")
    if not are_folders:
        return found
    kinds = {
        "split names": [name for name in every if split_word(name)],
        "shard numbers": list(filter(_SHARD_NAME.fullmatch, every)),
        "kinds of file": [n for n in every if is_content(n) or _ANNOTATION_NAME.fullmatch(n)],
    }
    for kind, alike in kinds.items():
        if alike and 2 * len(alike) >= len(every):
            found.append(f"These classes look like {kind}: {sample_names(alike)}.")
    advice = (
        "If these folders are not classes, pass --layout flat, or state the levels, as in "
        "--layout split/_/class."
    )
    return [" ".join([*found, advice])] if found else []


def _infer(paths: set[Parts]) -> Layout:
    wrapper = _wrapper(paths - {()})
    below = _subfolders(path[len(wrapper) :] for path in paths)
    depth, skip = len(wrapper), "_/" * len(wrapper)
    seconds = set().union(*below.values())
    if len(below) > 1 and not any(map(split_word, below)) and are_splits(seconds, at_least=2):
        warning = (
            f"Treated {sample_names(below)} as classes, and their subfolders as splits. If they "
            f"are separate datasets, build each on its own, or pass --layout {skip}_/split/class."
        )
        return Layout(wrapper, depth + 1, depth, warnings=(warning,))
    has_splits, is_certain = _top_folders_are_splits(below)
    layout = _with_splits(paths, wrapper) if has_splits else Layout(wrapper, None, depth)
    if not is_certain:
        taken, other = ("splits", "classes") if has_splits else ("classes", "splits")
        stated = f"{skip}{'class' if has_splits else 'split/class'}" if wrapper else other
        warning = f"Treated the top folders ({sample_names(below)}) as {taken}. "
        return _warn(layout, f"{warning}If they are {other}, pass --layout {stated}.")
    if not has_splits and not all(map(is_content, wrapper)):
        warning = f"Ignored {'/'.join(wrapper)}/, which holds everything. "
        return _warn(layout, f"{warning}If it is a split, pass --layout splits.")
    return layout


def _wrapper(paths: set[Parts]) -> Parts:
    shared = _shared_start(paths)
    tops = _subfolders(path[len(shared) :] for path in paths)
    for level, name in enumerate(shared):
        if _names_a_split(name) and not are_splits(tops, at_least=2):
            return shared[:level]
    return tuple(itertools.takewhile(is_content, shared)) if shared in paths else shared


def _top_folders_are_splits(below: Mapping[str, set[str]]) -> tuple[bool, bool]:
    """Returns the answer, and whether it is certain."""
    if not below or are_splits(below):
        return bool(below), True
    named = [top for top in below if is_split_name(top)]
    nested = [top for top, names in below.items() if "" not in names]
    if (named or len(nested) == len(below)) and all(map(_HAS_SPLIT_WORD.fullmatch, below)):
        return True, bool(named) or len(below) == 1
    # One name such as train_audio vouches for another such as test_soundscapes.
    worded = {top: found.start for top in below if (found := split_word(top))}
    is_vouched = len(set(worded.values())) > 1 and any(
        are_splits([t]) for t in worded.keys() - named
    )
    if 2 * len(worded if is_vouched else named_alike(below)) >= len(below):
        return True, False
    if not named and len(nested) < len(below):
        return False, True
    # A class can be called "train" too. But splits share their classes, and the subfolders of
    # classes seldom share names.
    uses = collections.Counter(name for names in below.values() for name in names if name)
    is_shared = max(uses.values(), default=0) > 1 or len(below) == 1
    return len(uses) > 1 and bool(nested) and (is_shared or set(nested) <= set(named)), False


def _with_splits(paths: set[Parts], wrapper: Parts) -> Layout:
    depth = len(wrapper)
    inside = collections.defaultdict(set)
    for path in (path for path in paths if len(path) > depth):
        inside[path[depth]].add(path[depth + 1 :])
    lone = {top: _shared_start(its) for top, its in inside.items()}
    forks = {top: _subfolders(p[len(lone[top]) :] for p in its) for top, its in inside.items()}
    levels, warnings = {}, []
    for top, names in lone.items():
        elsewhere = {name for other, its in forks.items() if other != top for name in its}
        ignored = 0
        while ignored < len(names) and names[ignored] not in elsewhere:
            name = names[ignored]
            if not (is_content(name) or _repeats_split(name, top)):
                if elsewhere.isdisjoint(forks[top]):
                    break
                warnings.append(f"{top}/{name}/")
            ignored += 1
        levels[_split_name(top)] = depth + 1 + ignored
    layout = Layout(wrapper, depth, depth + 1, levels)
    if warnings:
        warning = f"Ignored {sample_names(warnings)}, whose subfolders are classes elsewhere. "
        layout = _warn(layout, f"{warning}To keep them, pass --layout {'_/' * depth}split/class.")
    return layout


def _without_shards(layout: Layout, folders: Iterable[str]) -> Layout:
    names = {layout.place(folder)[1] or "" for folder in folders} - {""}
    if not names or not all(map(_SHARD_NAME.fullmatch, names)) or layout.class_level is None:
        return layout
    has_splits = layout.split_level is not None
    stated = "_/" * len(layout.wrapper) + ("split/class" if has_splits else "class")
    deeper = {split: level + 1 for split, level in layout.class_levels.items()}
    return _warn(
        dataclasses.replace(layout, class_level=layout.class_level + 1, class_levels=deeper),
        f"Treated the numbered folders ({sample_names(names)}) as shards. If they are classes, "
        f"pass --layout {stated}.",
    )


def _repeats_split(name: str, split: str) -> bool:
    words = [found.start for found in map(split_word, (name, split)) if found]
    is_same_word = len(words) == 2 and words[0] == words[1]
    return is_same_word or name.lower() == split.lower() or are_splits([name])


def _names_a_split(name: str) -> bool:
    return are_splits([name]) or _HAS_SPLIT_WORD.fullmatch(name) is not None


def _subfolders(paths: Iterable[Parts]) -> dict[str, set[str]]:
    """Maps each top folder to its subfolders, among which "" stands for an example."""
    below = collections.defaultdict(set)
    for path in filter(None, paths):
        below[path[0]].add(_at(path, 1) or "")
    return dict(below)


def _shared_start(paths: Iterable[Parts]) -> Parts:
    levels = map(set, zip(*paths, strict=False))
    return tuple(min(names) for names in itertools.takewhile(lambda each: len(each) == 1, levels))


def _parts(folder: str) -> Parts:
    return tuple(filter(None, folder.split("/")))


def _at(parts: Parts, level: int | None) -> str | None:
    return parts[level] if level is not None and level < len(parts) else None


def _split_name(folder: str) -> str:
    return re.sub(r"[ .()]", "_", folder.lower())


def _warn(layout: Layout, warning: str) -> Layout:
    return dataclasses.replace(layout, warnings=(*layout.warnings, warning))


def _require_distinct(folders: Iterable[str]) -> None:
    seen: dict[str, str] = {}
    for folder in sorted(folders):
        split = _split_name(folder)
        if seen.setdefault(split, folder) != folder:
            raise BuildError(
                f"The folders {seen[split]}/ and {folder}/ both name the split {split!r}; merge "
                "them or rename one"
            )
