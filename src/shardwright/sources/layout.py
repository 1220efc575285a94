"""Infers the split and the class of each example from its folder.

These are the rules, in order. docs/folders.md has them as a table.

1. An archive counts as extracted in place. Its name can give a split or a class.
   `formats.file_sets` applies this rule, since files of records follow it too.
2. Numbered folders of numbered archives are shards, and are ignored.
3. A folder that wraps everything else is ignored.
4. The top folders are splits if their names say so. Otherwise they are the classes of `train`.
5. In a split, a lone folder that only names the content or repeats the split is ignored. The next
   folders are the classes.
6. Numbered folders of files that have sidecars are shards, and are ignored.

No rule guesses. A tree with two readings gets a doubt, which names the `--layout` of each, and
which stops the build unless something else, such as a table of labels, settles it.
"""

import collections
import dataclasses
import itertools
import re
from collections.abc import Collection, Iterable, Mapping, Sequence

from shardwright.errors import BuildError, UsageError
from shardwright.formats.file_sets import shards_among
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
_UNLABELLED = re.compile(r"unlabell?ed", re.IGNORECASE)
_NEGATION = re.compile(r"(non?|not|without)[-_ ]?(.+)", re.IGNORECASE)
_LEVELS = ("split", "class", "_")
_SPLITS = re.compile(r"(_/)*splits")
_MANY_CLASSES = 10  # No tree has this many splits, with only `train` named as one.


@dataclasses.dataclass(frozen=True)
class Layout:
    """Says which folder of a path is the split, and which is the class. The top level is 0.

    Attributes:
      wrapper: the folders that every example must be in.
      split_level: None if everything is in `train`.
      class_level: None if there are no classes.
      class_levels: the level of the classes in each split that has a level of its own.
      shard_folders: the folders that count as no level, since they only hold shards.
      notes: which folders are ignored.
      split_doubt: if the splits could be others, the message that says so.
      class_doubt: if the classes could be at another level, the message that says so.
    """

    wrapper: Parts = ()
    split_level: int | None = None
    class_level: int | None = None
    class_levels: Mapping[str, int] = dataclasses.field(default_factory=dict)
    shard_folders: frozenset[Parts] = frozenset()
    notes: tuple[str, ...] = ()
    split_doubt: str | None = None
    class_doubt: str | None = None

    def place(self, folder: str) -> tuple[str | None, str | None]:
        """Returns the split and the class of an example in `folder`. Either can be None."""
        parts = _levels(folder, self.shard_folders)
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
        return "/".join(_levels(folder, self.shard_folders)[: self.split_level + 1])


def check_layout(text: str) -> None:
    levels = text.split("/")
    is_repeated = levels.count("split") > 1 or levels.count("class") > 1
    is_pattern = set(levels) <= set(_LEVELS) and not is_repeated
    if not (is_pattern or _SPLITS.fullmatch(text) or text in ("auto", "classes", "flat")):
        raise UsageError(
            "layout must be one of auto, classes, splits, flat, or the levels of the folders, as "
            f"in split/_/class; got {text!r}"
        )


def find_layout(
    folders: Collection[str],
    wanted: str = "auto",
    has_sidecars: bool = False,
    archives: Collection[str] = (),
) -> Layout:
    """Returns the layout of a tree. `require_one_reading` must accept it before it is used.

    Args:
      folders: those that directly hold examples.
      wanted: the value of `--layout`.
      has_sidecars: whether most examples have one.
      archives: the paths of the archives that hold examples.
    """
    shard_folders = _shard_folders(folders, archives) if wanted == "auto" else frozenset()
    paths = {_levels(folder, shard_folders) for folder in folders}
    if wanted == "auto":
        layout = dataclasses.replace(_infer(paths), shard_folders=shard_folders)
        layout = _without_shards(layout, folders) if has_sidecars else layout
    elif _SPLITS.fullmatch(wanted):
        layout = dataclasses.replace(_with_splits(paths, wanted.count("_")), notes=())
    else:
        levels = {name: n for n, name in enumerate(wanted.replace("classes", "class").split("/"))}
        layout = Layout((), levels.get("split"), levels.get("class"))
    if shard_folders:
        first = min(map(len, shard_folders)) - 1
        split_level = layout.split_level
        if split_level is not None and split_level >= first:
            split_level += 1
        names = {folder[-1] for folder in shard_folders}
        layout = _noting(layout, _shard_note(names, _stated(split_level, first)))
    if layout.split_level is not None:
        _require_distinct({_at(path, layout.split_level) or "" for path in paths})
    return layout


def require_one_reading(
    root: str,
    layout: Layout,
    folder_classes: Mapping[str, Collection[str]],
    are_splits_stated: bool = False,
) -> None:
    """Raises BuildError if an inferred layout is one of several that the tree could have.

    Args:
      root: the source, for the message.
      layout: what was inferred.
      folder_classes: the classes of each split, if nothing but their folders says what they are.
      are_splits_stated: whether a table or a list gives every example its split.
    """
    classes = {split: names for split, names in folder_classes.items() if names}
    doubt = layout.split_doubt if classes or not are_splits_stated else None
    if classes:
        doubt = doubt or layout.class_doubt or _doubt_about_classes(layout, classes)
    if doubt:
        raise BuildError(f"The folders of {root} can be read in two ways. {doubt}")


def class_notes(classes: Mapping[str, Collection[str]]) -> list[str]:
    """Returns what is unusual about the classes of each split."""
    notes = []
    single = [f"{split} ({min(names)})" for split, names in classes.items() if len(names) == 1]
    if single:
        notes.append(f"These splits have only one class: {sample_names(single)}.")
    apart = _apart_from_train(classes)
    if apart:
        notes.append(f"No class of {sample_names(apart)} is in train.")
    trained = _trained(classes)
    new = {name for split in classes if split not in apart for name in classes[split]} - trained
    if trained and new:
        notes.append(f"These classes are not in train: {sample_names(new)}.")
    return notes


def _trained(classes: Mapping[str, Collection[str]]) -> set[str]:
    of_train = (split for split in classes if _start_of_split_word(split) == "tra")
    return {name for split in of_train for name in classes[split]}


def _apart_from_train(classes: Mapping[str, Collection[str]]) -> list[str]:
    trained = _trained(classes)
    return [
        split for split, names in classes.items() if trained and names and trained.isdisjoint(names)
    ]


def _doubt_about_classes(layout: Layout, classes: Mapping[str, Collection[str]]) -> str | None:
    """Says why the folders that would be classes may be something else."""
    every = {name for names in classes.values() for name in names}
    has_splits = layout.split_level is not None
    as_classes, as_nothing = _with_classes(layout), _stated(layout.split_level, None)
    # In `mask/` and `no_mask/`, a mask is what the pictures show.
    negated = {match[2].lower() for match in map(_NEGATION.fullmatch, every) if match}
    # Splits differ in size, so they would not have the same numbers of shards.
    are_shared = len(classes) > 1 and all(set(names) == every for names in classes.values())
    shards = [n for n in every if _SHARD_NAME.fullmatch(n) and not (are_shared and n.isdecimal())]
    kinds = {
        # Within a split, `train` is a vehicle.
        "splits": [n for n in every if split_word(n) and not (has_splits and n.lower() == "train")],
        "shards": shards,
        "kinds of file": [
            name
            for name in every
            if (is_content(name) or _ANNOTATION_NAME.fullmatch(name))
            and name.lower() not in negated
        ],
    }
    for kind, alike in kinds.items():
        # Beside `sketch`, `photo` is a class. Kinds of file come in pairs, as images and masks do.
        is_lone_word = kind == "kinds of file" and len(alike) == 1 and len(every) > 1
        if 2 * len(alike) >= len(every) and not is_lone_word:
            is_top = kind == "splits" and not has_splits
            other = _as_splits(len(layout.wrapper)) if is_top else as_nothing
            return (
                f"{sample_names(alike)} may be {kind}. If so, pass --layout {other}. If they are "
                f"classes, pass --layout {as_classes}"
            )
    unlabelled = list(filter(_UNLABELLED.fullmatch, every))
    if unlabelled:
        return (
            f"{sample_names(unlabelled)} may hold examples with no class. If so, move it away, or "
            f"make it a split. If it is a class, pass --layout {as_classes}"
        )
    # Numbers stand for speakers or people, whom splits seldom share.
    apart = [] if all(map(str.isdecimal, every)) else _apart_from_train(classes)
    if apart and len(_trained(classes)) > 1:
        names = sample_names({name for split in apart for name in classes[split]})
        return (
            f"No folder of {sample_names(apart)} is a class of train: {names}. If they are new "
            f"classes, pass --layout {as_classes}. If not, rename them, or move their files up"
        )
    return _doubt_about_spelling(classes, as_classes)


def _doubt_about_spelling(classes: Mapping[str, Collection[str]], as_classes: str) -> str | None:
    """Finds a split that has `dogs` in place of the `dog` of train."""

    def stem(name: str) -> str:
        return re.sub(r"[-_ ]|s$", "", name.lower())

    trained = _trained(classes)
    for split, names in sorted(classes.items()):
        missing = {stem(name): name for name in sorted(trained.difference(names))}
        for name in sorted(set(names) - trained):
            twin = missing.get(stem(name))
            if twin and twin.lower() != name.lower():  # Letter case has a check of its own.
                return (
                    f"{split} has {name} where train has {twin}. If they are one class, rename "
                    f"one. If they are two, pass --layout {as_classes}"
                )
    return None


def _infer(paths: set[Parts]) -> Layout:
    wrapper = _wrapper(paths - {()})
    below = _subfolders(path[len(wrapper) :] for path in paths)
    depth, tops = len(wrapper), sample_names(below)
    if _are_surely_splits(below):
        return dataclasses.replace(_with_splits(paths, depth), wrapper=wrapper)
    layout = Layout(wrapper, None, depth)
    seconds = set().union(*below.values())
    as_classes = _stated(None, depth)
    if len(below) > 1 and not any(map(split_word, below)) and are_splits(seconds, at_least=2):
        doubt = (
            f"If {tops} are classes with splits inside, pass --layout {_stated(depth + 1, depth)}. "
            "If they are separate datasets, build each on its own, or join them with --layout "
            f"{_as_splits(depth + 1)}"
        )
        return dataclasses.replace(layout, split_doubt=doubt)
    doubt = (
        f"If {tops} are splits, pass --layout {_as_splits(depth)}. If they are classes, pass "
        f"--layout {as_classes}"
    )
    if _may_be_splits(below):
        return dataclasses.replace(layout, split_doubt=doubt)
    # Numbered subfolders are chapters or years. Named ones, as in `pets/cat`, may be classes.
    are_named = "" not in seconds and not all(map(_is_numbered, seconds))
    if are_named and any(len(names) > 1 for names in below.values()):
        doubt += f". If their subfolders are the classes, pass --layout {_stated(None, depth + 1)}"
        return dataclasses.replace(layout, class_doubt=doubt)
    if are_named and not all(map(is_content, seconds)):
        note = f"The top folders ({tops}) are the classes, and their subfolders are ignored."
        layout = _noting(layout, note)
    if not all(map(is_content, wrapper)):
        return _noting(layout, f"Ignored {'/'.join(wrapper)}/, which holds everything.")
    return layout


def _wrapper(paths: set[Parts]) -> Parts:
    shared = shared_start(paths)
    tops = _subfolders(path[len(shared) :] for path in paths)
    for level, name in enumerate(shared):
        if _names_a_split(name) and not are_splits(tops, at_least=2):
            return shared[:level]
    return tuple(itertools.takewhile(is_content, shared)) if shared in paths else shared


def _are_surely_splits(below: Mapping[str, set[str]]) -> bool:
    """`below` maps each top folder to its subfolders."""
    if not below or are_splits(below):
        return bool(below)
    nested = {top for top, names in below.items() if "" not in names}
    if all(map(_HAS_SPLIT_WORD.fullmatch, below)):
        are_varied = len(below) == 1 or len(set(map(_start_of_split_word, below))) > 1
        if any(map(is_split_name, below)) or (are_varied and len(nested) == len(below)):
            return True
    # As in seg_train, seg_test and seg_pred, where the first two have subfolders.
    alike = named_alike(below)
    return 2 * len(alike) > len(below) and nested.issuperset(alike)


def _may_be_splits(below: Mapping[str, set[str]]) -> bool:
    """Whether the names of the top folders, or the subfolders that they share, suggest splits."""
    nested = [top for top, names in below.items() if "" not in names]
    named = [top for top in below if are_splits([top])]
    is_vehicle = [top.lower() for top in named] == ["train"] and named[0] not in nested
    if named and not (is_vehicle and len(below) >= _MANY_CLASSES):
        return True
    if below and 2 * len(named_alike(below)) >= len(below):
        return True
    uses = collections.Counter(name for top in nested for name in below[top])
    is_shared = max(uses.values(), default=0) > 1
    # Classes can each keep their files in a folder such as `images`.
    names_only_content = len(uses) == 1 and is_content(min(uses))
    return is_shared and not names_only_content and 2 * len(nested) >= len(below)


def _with_splits(paths: set[Parts], depth: int) -> Layout:
    """Returns the layout whose splits are at the level `depth`."""
    inside = collections.defaultdict(set)
    for path in (path for path in paths if len(path) > depth):
        inside[path[depth]].add(path[depth + 1 :])
    lone = {top: shared_start(its) for top, its in inside.items()}
    forks = {top: _subfolders(p[len(lone[top]) :] for p in its) for top, its in inside.items()}
    levels, passed = {}, []
    for top, names in lone.items():
        elsewhere = {name for other, its in forks.items() if other != top for name in its}
        ignored = 0
        while ignored < len(names) and names[ignored] not in elsewhere:
            name = names[ignored]
            if not (is_content(name) or _repeats_split(name, top)):
                if elsewhere.isdisjoint(forks[top]):
                    break
                passed.append(f"{top}/{name}/")
            ignored += 1
        levels[_split_name(top)] = depth + 1 + ignored
    layout = Layout((), depth, depth + 1, levels)
    if passed:
        note = f"Ignored {sample_names(passed)}, whose subfolders are classes elsewhere."
        layout = _noting(layout, note)
    return layout


def _shard_folders(folders: Iterable[str], archives: Collection[str]) -> frozenset[Parts]:
    """Returns the numbered folders above numbered archives, if their siblings are such too."""
    numbered = {
        path[: level + 1]
        for path in {_parts(archive)[:-1] for archive in shards_among(archives)}
        for level, name in enumerate(path)
        if _is_numbered(name)
    }
    if not numbered:
        return frozenset()
    with_others = {
        path[:level]
        for path in map(_parts, folders)
        for level in range(len(path))
        if path[: level + 1] not in numbered
    }
    return frozenset(path for path in numbered if path[:-1] not in with_others)


def _is_numbered(name: str) -> bool:
    return name.isdecimal() or _SHARD_NAME.fullmatch(name) is not None


def _without_shards(layout: Layout, folders: Iterable[str]) -> Layout:
    names = {layout.place(folder)[1] or "" for folder in folders} - {""}
    if not names or not all(map(_SHARD_NAME.fullmatch, names)) or layout.class_level is None:
        return layout
    deeper = {split: level + 1 for split, level in layout.class_levels.items()}
    moved = dataclasses.replace(layout, class_level=layout.class_level + 1, class_levels=deeper)
    return _noting(moved, _shard_note(names, _with_classes(layout)))


def _shard_note(names: Iterable[str], stated: str) -> str:
    return (
        f"The numbered folders ({sample_names(names)}) hold shards. To make them classes, pass "
        f"--layout {stated}."
    )


def _with_classes(layout: Layout) -> str:
    """Returns the `--layout` that states this one."""
    if layout.split_level is None:
        return _stated(None, layout.class_level)
    return _as_splits(layout.split_level)


def _as_splits(level: int) -> str:
    return "_/" * level + "splits"


def _stated(split_level: int | None, class_level: int | None) -> str:
    """Returns the `--layout` that has the splits and the classes at these levels."""
    names = {split_level: "split", class_level: "class"}
    last = max((level for level in names if level is not None), default=-1)
    stated = "/".join(names.get(level, "_") for level in range(last + 1))
    return {"": "flat", "class": "classes"}.get(stated, stated)


def _start_of_split_word(name: str) -> str | None:
    found = split_word(name)
    return found.start if found else None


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


def shared_start(paths: Iterable[Sequence[str]]) -> Parts:
    """Returns the folders that all of the paths start with."""
    levels = map(set, zip(*paths, strict=False))
    return tuple(min(names) for names in itertools.takewhile(lambda each: len(each) == 1, levels))


def _parts(folder: str) -> Parts:
    return tuple(filter(None, folder.split("/")))


def _levels(folder: str, shard_folders: Collection[Parts]) -> Parts:
    parts = _parts(folder)
    if not shard_folders:
        return parts
    return tuple(name for n, name in enumerate(parts) if parts[: n + 1] not in shard_folders)


def _at(parts: Parts, level: int | None) -> str | None:
    return parts[level] if level is not None and level < len(parts) else None


def _split_name(folder: str) -> str:
    return re.sub(r"[ .()]", "_", folder.lower())


def _noting(layout: Layout, note: str) -> Layout:
    return dataclasses.replace(layout, notes=(*layout.notes, note))


def _require_distinct(folders: Iterable[str]) -> None:
    seen: dict[str, str] = {}
    for folder in sorted(folders):
        split = _split_name(folder)
        if seen.setdefault(split, folder) != folder:
            raise BuildError(
                f"The folders {seen[split]}/ and {folder}/ both name the split {split!r}; merge "
                "them or rename one"
            )
