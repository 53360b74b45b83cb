"""Trace a rule's run once for many settings. Those that JAX cannot trace split it into several."""

import dataclasses
import functools
import warnings
from collections.abc import Collection, Hashable, Iterator
from typing import NamedTuple

import jax
import numpy as np
import optax

from jaxgd._core.layout import Layout
from jaxgd._core.result import Result
from jaxgd._core.trees import Array, PyTree, host_array
from jaxgd._jax.mapping import depends_on_each
from jaxgd._jax.staging import Staged, stage
from jaxgd._studies.plan import StudyPlan
from jaxgd._studies.problem import StudyProblem
from jaxgd._studies.routes import picked
from jaxgd._studies.search import Search
from jaxgd._studies.settings import Settings, columns, identity, is_number
from jaxgd._studies.starts import Starts, mapped_together
from jaxgd._studies.swept import Swept

_LARGEST_WHOLE = 2**24  # float32 holds every whole number up to here


class RunInputs(NamedTuple):
    """What differs between the runs of one program. `numbers` are the settings that it traced."""

    numbers: dict[str, jax.Array | np.ndarray]
    params: PyTree
    seed: Array


@dataclasses.dataclass(frozen=True)
class StudyProgram:
    """A traced `run(inputs, tables)` of so many `steps`, which serves these points of a search."""

    run: Staged
    steps: int
    points: list[int]
    numbers: dict[str, np.ndarray]  # by setting, an entry for each point
    starts: dict[int, Starts]  # by point. All have the same seeds, and can be mapped together.

    @property
    def layout(self) -> Layout:
        return self.starts[self.points[0]].layout

    @property
    def seeds(self) -> Collection[int]:
        """The seeds that it serves."""
        return self.starts[self.points[0]].params.keys()

    @property
    def has_one_start(self) -> bool:
        """Whether, for a given seed, all of its points start alike."""
        return len(set(map(id, self.starts.values()))) == 1

    @property
    def example(self) -> RunInputs:
        """Inputs for one run, with the first point and the first start."""
        return _example(self.starts[self.points[0]], self.numbers)

    def inputs_of(self, seeds: list[int], points: list[list[int]]) -> RunInputs:
        """The inputs of a group that has a row for each seed, with these points in each row.

        The points of a row must start alike.
        """
        starts = [self.starts[row[0]].params[seed] for seed, row in zip(seeds, points, strict=True)]
        entries = np.searchsorted(self.points, points)
        return RunInputs(
            params=jax.tree.map(lambda *x: np.stack(x), *starts),
            seed=np.array(seeds, np.uint32),
            numbers={key: x[entries] for key, x in self.numbers.items()},
        )


def programs_of(plan: StudyPlan, search: Search, points: list[int]) -> list[StudyProgram]:
    """Programs that cover these points of a search, from every start."""
    routes, all_starts = search.routes, plan.starts[search.name]
    traceable = (routes.rule | routes.objective) - routes.run
    values = columns(search.points)
    mapped = [key for key in values if key in traceable and _can_be_mapped(values[key])]
    programs: list[StudyProgram] = []
    for starts in mapped_together({i: all_starts[i] for i in points}):
        for program in Tracer(plan.problem, search, starts).cover(list(starts), mapped):
            programs.append(_sharing_arrays(program, programs[-1]) if programs else program)
    _warn_of_loops(search, mapped, programs)
    return programs


class PlainProblem(NamedTuple):
    """A study's problem under a rule that never changes.

    Attributes:
        starts: Those of all seeds.
        has_settings: Whether every point changes the problem, so that it is that of the first.
    """

    program: StudyProgram
    starts: list[Starts]
    has_settings: bool


def plain_problem(plan: StudyPlan) -> PlainProblem:
    """Trace a plan's problem apart from its rules. It raises if the problem cannot be run."""
    every = [(search, i) for search in plan.searches for i in range(len(search.points))]
    unchanged = ((x, i) for x, i in every if x.routes.of_problem.isdisjoint(x.points[i]))
    search, i = next(unchanged, every[0])
    point, starts = picked(search.points[i], search.routes.of_problem), plan.starts[search.name][i]
    # Only `minimize`'s own method takes every penalty.
    rule = optax.scale(-1.0) if plan.problem.options.get("penalty") is None else None
    routes = dataclasses.replace(search.routes, rule=frozenset())
    plain = Search("plain descent", rule, [point], routes=routes)
    (program,) = Tracer(plan.problem, plain, {0: starts[0]}).cover([0], [])
    return PlainProblem(program, starts, has_settings=bool(point))


@dataclasses.dataclass(frozen=True)
class Tracer:
    """Traces the runs of one search from one kind of start.

    In each method, `points` are numbers of the search's points, and `keys` name the settings that
    are to be inputs of the program and not constants.
    """

    problem: StudyProblem
    search: Search
    starts: dict[int, Starts]  # by point

    def cover(self, points: list[int], keys: list[str]) -> Iterator[StudyProgram]:
        """Programs for all of the points, each with as many of the `keys` as JAX can trace."""
        for part in self._split(points, keys):
            settings = self.search.points[part[0]]
            varied = [key for key in keys if is_number(settings.get(key))]
            try:
                program = self.trace(part, varied)
            except Exception as error:
                if not varied:
                    error.add_note(f"while running the rule {self.search.name!r} with {settings}")
                    raise
                program = None
            if program is None:
                yield from self.cover(part, self._fewer_keys(part, varied))
            else:
                yield program

    def _split(self, points: list[int], keys: list[str]) -> list[list[int]]:
        """Gather the points that differ only in their starts, and in numbers under `keys`."""
        parts: dict[frozenset[tuple[str, Hashable]], list[int]] = {}
        for i in points:
            constants = frozenset(
                (key, None if key in keys and is_number(x) else identity(x))
                for key, x in self.search.points[i].items()
                if key not in self.search.routes.start
            )
            parts.setdefault(constants, []).append(i)
        return list(parts.values())

    def _fewer_keys(self, points: list[int], keys: list[str]) -> list[str]:
        """Of `keys` that cannot be traced together, those that can be alone; if all, then none."""
        if len(keys) == 1:
            return []
        traceable = [key for key in keys if self._can_trace(points, key)]
        return [] if traceable == keys else traceable

    def _can_trace(self, points: list[int], key: str) -> bool:
        try:
            self.trace(points, [key])
        except Exception:  # an error that is not about tracing comes back with the plain number
            return False
        return True

    def trace(self, points: list[int], keys: list[str]) -> StudyProgram:
        """One program for points that differ only in their starts and under `keys`."""
        chosen = [self.search.points[i] for i in points]
        # Whole numbers become floats too: with a JAX integer, `10**-k` is 0 and `2**k` wraps.
        exact = {key: np.array([point[key] for point in chosen], float) for key in keys}
        numbers = {key: x.astype(jax.dtypes.canonicalize_dtype(float)) for key, x in exact.items()}
        compared = {key: x for key, x in exact.items() if self._branches_on(chosen[0], key)}
        starts = self.starts[points[0]]
        example = _example(starts, numbers)
        traced = functools.partial(self._run, chosen[0], compared, starts.layout)
        run = stage(traced, example, self.problem.tables)
        if not depends_on_each(run, slice(len(keys))):  # the numbers come first
            # As after `isinstance(decay, float)`. The plain number may well be used.
            raise TypeError(f"the run passes over a traced value among {keys}")
        steps = self.problem.at(chosen[0], self.search.routes).budget
        return StudyProgram(run, steps, points, numbers, {i: self.starts[i] for i in points})

    def _run(
        self,
        settings: Settings,
        compared: dict[str, np.ndarray],
        layout: Layout,
        inputs: RunInputs,
        tables: PyTree,
    ) -> Result:
        """One run. `compared` has all values of the settings that the rule's function compares."""
        # Weakly typed, like the Python numbers that they stand for, so they widen no parameter.
        weak = {key: jax.lax.full_like(0.0, x) for key, x in inputs.numbers.items()}
        swept = {key: Swept(weak[key], values) for key, values in compared.items()}
        problem = self.problem.at(settings | weak, self.search.routes)
        rule = self.search.make(settings | weak | swept, problem.budget)
        return problem.run(rule, layout, inputs.params, inputs.seed, tables)

    def _branches_on(self, settings: Settings, key: str) -> bool:
        """Whether the function that makes the rule branches on this setting, in Python."""
        if key not in self.search.routes.rule:
            return False
        steps = self.problem.at(settings, self.search.routes).budget

        def make(number: jax.Array) -> None:
            self.search.make(settings | {key: number}, steps)

        try:
            jax.eval_shape(make, 1.0)
        except Exception as error:
            return isinstance(error, jax.errors.TracerBoolConversionError)
        return False


def _example(starts: Starts, numbers: dict[str, np.ndarray]) -> RunInputs:
    return RunInputs({key: x[0] for key, x in numbers.items()}, starts.first, np.uint32(0))


def _can_be_mapped(values: list[object]) -> bool:
    """Whether a setting has several numbers, and a float can stand for each."""
    numbers = set(filter(is_number, values))
    too_long = any(isinstance(x, int) and abs(x) > _LARGEST_WHOLE for x in numbers)
    return len(numbers) > 1 and not too_long


def _sharing_arrays(program: StudyProgram, other: StudyProgram) -> StudyProgram:
    """`program`, with the `other`'s copy of each captured array that both have."""
    mine, theirs = program.run.constants, other.run.constants
    shared = [b if _are_equal(a, b) else a for a, b in zip(mine, theirs, strict=False)]
    run = dataclasses.replace(program.run, constants=(*shared, *mine[len(shared) :]))
    return dataclasses.replace(program, run=run)


def _are_equal(a: Array, b: Array) -> bool:
    if a is b:
        return True
    return jax.typeof(a) == jax.typeof(b) and host_array(a).tobytes() == host_array(b).tobytes()


def _warn_of_loops(search: Search, mapped: list[str], programs: list[StudyProgram]) -> None:
    """Warn of a fraction that is compiled for each value. Whole numbers often have to be."""
    for key in mapped:
        points = (search.points[i] for x in programs if key not in x.numbers for i in x.points)
        values = {x for point in points if isinstance(x := point.get(key), float)}
        if len(values) > 1 and not all(x.is_integer() for x in values):
            warnings.warn(
                f"{search.name!r} is compiled for each of {len(values):,} values of {key}, as it "
                "needs a plain number there or does not use it. To compile it once, hand "
                f"{key} to optax or jax.numpy as it comes, with no float(), int(), math or NumPy. "
                "For a rate inside a schedule, make the schedule with a peak of 1, and pass "
                f"`lambda step: {key} * schedule(step)`.",
                RuntimeWarning,
                stacklevel=2,
            )
