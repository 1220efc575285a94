"""Lists the inputs of a build from a source, infers its schema and plans its shards."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Iterator, Sequence

from shardwright.engine import jobs, scans
from shardwright.engine.jobs import Launch
from shardwright.engine.user_state import UserState
from shardwright.errors import UsageError
from shardwright.formats.settings import Settings
from shardwright.formats.tfds.description import BaseDescription
from shardwright.runners import fingerprint, payload
from shardwright.runners.fingerprint import State
from shardwright.runners.user_code import UserCode
from shardwright.schema.classes import class_names
from shardwright.schema.field import Field, walk
from shardwright.schema.splits import Fractions
from shardwright.sources.base import Listing, Source, loader_of
from shardwright.sources.functions import setup_of
from shardwright.storage import checksums, spool
from shardwright.storage.input_file import locate
from shardwright.util import forking
from shardwright.util.terminal import tell
from shardwright.writer import process_loading
from shardwright.writer.held_out.division import Division
from shardwright.writer.plan import PlannedShard, assign_splits, make_plan
from shardwright.writer.process_loading import Chunk, LoadedChunk
from shardwright.writer.recipe import Features, Recipe, accept_rejected, infer_schema, list_inputs
from shardwright.writer.source_job import BuildPlan

# These stand among the hashes of the code, for the values that the builder's `setup` gave.
_SETUP_PREFIX = "setup:"
_UNKNOWN_SETUP = f"{_SETUP_PREFIX}unknown"


@dataclasses.dataclass(frozen=True, kw_only=True)
class SourceRequest:
    """What to build.

    Attributes:
      description: names the dataset and its version folder.
      code: the user's files behind the source.
      is_copy: whether the source is a dataset, whose values and class numbers must not change.
    """

    source: Source
    features: Features
    description: BaseDescription
    settings: Settings
    code: UserCode = dataclasses.field(default_factory=UserCode)
    is_copy: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class Planned:
    """A build whose inputs are listed and whose shards are planned.

    Attributes:
      processes: those that run the user's code, if it is declared to be stateless.
      division: how fractions divide the source, if they do.
      are_classes_fixed: whether the builder has chosen the numbers of its classes itself.
      replaces: as in `DatasetCommitter`.
    """

    plan: BuildPlan
    description: BaseDescription
    launch: Launch
    notes: Sequence[str]
    processes: forking.ForkPool | None
    are_classes_fixed: bool
    replaces: int = 0
    division: Division | None = None

    @property
    def target(self) -> str:
        return self.description.folder

    def with_fields(self, fields: tuple[Field, ...]) -> "Planned":
        """Returns the plan that stores these fields, which number the same classes differently."""
        plan, listed = self.plan, self.plan.recipe.fields
        if fields == listed:
            return self
        recipe = dataclasses.replace(plan.recipe, fields=fields, listed_fields=listed)
        digest = checksums.digest([plan.recipe_digest, class_names(fields)])
        return dataclasses.replace(
            self,
            plan=dataclasses.replace(plan, recipe=recipe, recipe_digest=digest),
            description=self.description.with_features(fields, {}),
        )


@contextlib.contextmanager
def planned(
    request: SourceRequest, launch: Launch, is_stateless: bool, earlier: str
) -> Iterator[Planned]:
    """The plan holds temporary files and processes, which last until the block ends.

    The inputs of the dataset in the folder `earlier` keep their splits.
    """
    source, settings, runner = request.source, request.settings, launch.runner
    target = request.description.folder
    with contextlib.ExitStack() as stack:
        stack.callback(spool.release)
        stack.enter_context(scans.delegated(launch, source.root, target))
        listed_at = time.time()
        listing, declared = list_inputs(source, request.features)
        if launch.show_progress and listing.summary:
            tell("\n".join(listing.summary))
        fields = infer_schema(listing, declared)
        description = request.description.with_features(fields, declared)
        _reject_own_output(source.root, listing, target)
        rejected = accept_rejected(source.root, listing, settings)
        items = listing.items
        if settings.split_fractions and not listing.dealt:
            items = assign_splits(items, Fractions.parse(settings.split_fractions))
        loader = loader_of(source, listing)
        division = Division.of(listing, fields, settings, target, earlier)
        if division:
            items = division.apply(items, loader)
        shards, notes = make_plan(description.name, items, settings, listing.ordered)
        if runner.runs_in_containers:
            _reject_local_files(shards)

        state = UserState(loader, request.code, source.root, is_shared=not runner.in_process)
        has_changed = None if is_stateless else state.has_changed
        code = stack.enter_context(fingerprint.of_source(source, request.code, has_changed))
        watch = state if code.is_users and not is_stateless else None
        recipe = Recipe(source.root, loader, listing.processing, fields, settings, watch=watch)
        processes = None
        if code.is_users and is_stateless and runner.in_process and runner.workers > 1:
            processes = _start_processes(recipe, state, launch)
            stack.callback(processes.close)
        hashes = list(code.hashes)
        if setup_of(loader):
            hashes.append(_hash_of_setup(state, processes, launch, target))

        origin = recipe.origin(listing, hashes)
        if division and division.pins:
            origin = dataclasses.replace(origin, pins=division.pins)
        plan = BuildPlan(
            recipe=recipe,
            recipe_digest=recipe.digest(origin),
            origin=origin,
            shards=shards,
            rejected=rejected,
            listed_at=listed_at,
            shuffle_seed=listing.shuffle_seed,
            is_traceable=_UNKNOWN_SETUP not in hashes,
        )
        yield Planned(
            plan=plan,
            description=description,
            launch=launch,
            notes=[*listing.notes, *notes],
            processes=processes,
            division=division,
            are_classes_fixed=request.is_copy or _declares_classes(fields, listing),
        )


def _declares_classes(fields: Sequence[Field], listing: Listing) -> bool:
    """Whether a label of the builder's own has other classes than those that the listing found."""
    declared = (part for field in fields if field not in listing.fields for part in walk([field]))
    return any(part.class_names not in ((), tuple(listing.class_names)) for part in declared)


def _start_processes(recipe: Recipe, state: UserState, launch: Launch) -> forking.ForkPool:
    """They start before `setup` and the workers' threads, so they inherit nothing from either."""
    serve = functools.partial(_serve, recipe, state)
    if forking.can_fork(runs_users_code=True):
        return forking.ForkPool(launch.runner.workers, serve)
    return forking.InterpreterPool(
        launch.runner.workers, payload.self_contained(serve, launch.code)
    )


def _serve(recipe: Recipe, state: UserState, chunk: Chunk | None) -> LoadedChunk | State:
    """Loads a chunk in a process of the pool. Without one, it reports what `setup` gave."""
    return process_loading.load_chunk(recipe, chunk) if chunk else state.after_setup()


def _hash_of_setup(
    state: UserState, processes: forking.ForkPool | None, launch: Launch, target: str
) -> str:
    """Runs `setup` where `examples` will run, since it may need what only a worker has."""
    runner = launch.runner
    if processes:
        found = processes.call(None)
    elif runner.in_process:
        found = state.after_setup()
    elif runner.dry_run or runner.makes_template:
        return _UNKNOWN_SETUP
    else:
        probe = dataclasses.replace(launch, name=f"setup-{launch.name}")
        dataset_home = target.rsplit("/", 2)[0]
        [found] = jobs.map_on_workers(UserState.after_setup, [state], dataset_home, probe)
        state.planned_digest = found.digest
    return _SETUP_PREFIX + found.digest if found.is_complete else _UNKNOWN_SETUP


def _reject_local_files(shards: Sequence[PlannedShard]) -> None:
    """A source in a bucket can name files outside it. Each shard's first item stands for all."""
    for file in (file for shard in shards for file in shard.items[0].files):
        # Only a file that was found here has a version. Any other may be in the workers' image.
        if file.path.startswith("/") and file.version is not None:
            raise UsageError(
                f"{file.path} is on this machine, where workers cannot reach it. Copy such files "
                "to a bucket, and refer to them there"
            )


def _reject_own_output(root: str, listing: Listing, target: str) -> None:
    home = target.rsplit("/", 2)[0] + "/"  # It holds every format and version of this dataset.
    if not home.startswith(f"{root}/"):
        return
    for file in (file for item in listing.items for file in item.files):
        if locate(root, file.path).startswith(home):
            raise UsageError(
                f"{locate(root, file.path)} is part of this dataset, and would be taken for its "
                "input. Choose a --data-dir outside the source"
            )
