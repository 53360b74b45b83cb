"""Trace a rule's run once for many settings. Those that JAX cannot trace split it into several."""

import dataclasses
import functools
import warnings
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import optax

from jaxgd._core.result import Result
from jaxgd._core.trees import PyTree, host_array
from jaxgd._jax.mapping import depends_on_each
from jaxgd._jax.staging import Staged, stage
from jaxgd._studies.problem import StudyProblem
from jaxgd._studies.search import Search
from jaxgd._studies.settings import Settings, columns, identity, is_number
from jaxgd._studies.starts import Starts
from jaxgd._studies.swept import Swept

_LARGEST_WHOLE = 2**24  # float32 holds every whole number up to here


@dataclasses.dataclass(frozen=True)
class StudyProgram:
    """`run(params, seed, numbers, tables)` serves these points of a search and these starts."""

    run: Staged
    points: list[int]
    numbers: dict[str, np.ndarray]  # an entry for each point
    starts: Starts

    @property
    def example(self) -> tuple[PyTree, np.uint32, dict[str, np.ndarray]]:
        """The arguments of `run` that differ between runs, for the first of them."""
        numbers = {key: x[0] for key, x in self.numbers.items()}
        return self.starts.params[0], np.uint32(0), numbers


def programs_of(
    problem: StudyProblem, search: Search, all_starts: list[Starts]
) -> list[StudyProgram]:
    """Programs that cover the search's points from every start."""
    points = search.points
    # Whole numbers are mapped as floats too: with a JAX integer, `10**-k` is 0 and `2**k` wraps.
    dtype = jax.dtypes.canonicalize_dtype(float)
    mapped = [key for key, values in columns(points).items() if _is_mapped(values)]

    def trace(members: list[int], keys: list[str], starts: Starts) -> StudyProgram:
        exact = {key: np.array([points[i][key] for i in members], float) for key in keys}
        numbers = {key: x.astype(dtype) for key, x in exact.items()}
        settings = points[members[0]]
        tested = {key: x for key, x in exact.items() if _is_tested(search, settings, key)}
        run = functools.partial(_run, problem, search, settings, tested, starts)
        examples = starts.params[0], np.uint32(0), {key: x[0] for key, x in numbers.items()}
        staged = stage(run, *examples, problem.tables)
        first = len(jax.tree.leaves(examples[:2]))
        if not depends_on_each(staged, slice(first, first + len(keys))):
            # As after `isinstance(decay, float)`. The plain number may well be used.
            raise TypeError(f"the rule passes over a traced value among {keys}")
        return StudyProgram(staged, members, numbers, starts)

    def can_trace(members: list[int], key: str, starts: Starts) -> bool:
        try:
            trace(members, [key], starts)
        except Exception:  # an error that is not about tracing comes back with the plain number
            return False
        return True

    def cover(members: list[int], keys: list[str], starts: Starts) -> Iterator[StudyProgram]:
        for part in _split(points, members, keys):
            settings = points[part[0]]
            varied = [key for key in keys if is_number(settings.get(key))]
            try:
                program = trace(part, varied, starts)
            except Exception as error:
                if not varied:
                    error.add_note(f"while running the rule {search.name!r} with {settings}")
                    raise
                program = None
            if program is not None:
                yield program
                continue
            alone = [key for key in varied if len(varied) > 1 and can_trace(part, key, starts)]
            yield from cover(part, [] if alone == varied else alone, starts)

    programs: list[StudyProgram] = []
    for starts in all_starts:
        for program in cover(list(range(len(points))), mapped, starts):
            programs.append(_sharing_arrays(program, programs[-1]) if programs else program)
    _warn_of_loops(search, mapped, programs)
    return programs


def plain_program(problem: StudyProblem, starts: Starts) -> StudyProgram:
    """The problem under a rule that never changes. It raises if the problem cannot be run."""
    # Only `minimize`'s own method takes every penalty.
    rule = optax.scale(-1.0) if problem.options.get("penalty") is None else None
    return programs_of(problem, Search("plain descent", lambda: rule, [{}]), [starts])[0]


def _run(
    problem: StudyProblem,
    search: Search,
    settings: Settings,
    tested: dict[str, np.ndarray],
    starts: Starts,
    params: PyTree,
    seed: jax.Array,
    numbers: dict[str, jax.Array],
    tables: PyTree,
) -> Result:
    # Weakly typed, like the Python numbers that they stand for, so that they widen no parameter.
    weak = {key: jax.lax.full_like(0.0, x) for key, x in numbers.items()}
    swept = {key: Swept(weak[key], values) for key, values in tested.items()}
    return problem.run(search.make(**settings | weak | swept), starts.layout, params, seed, tables)


def _is_tested(search: Search, settings: Settings, key: str) -> bool:
    """Whether the function that makes the rule branches on this setting."""

    def make(number: jax.Array) -> None:
        search.make(**settings | {key: number})

    try:
        jax.eval_shape(make, 1.0)
    except Exception as error:
        return isinstance(error, jax.errors.TracerBoolConversionError)
    return False


def _sharing_arrays(program: StudyProgram, other: StudyProgram) -> StudyProgram:
    """Each trace copies the arrays that the objective captures, and one copy is enough."""
    mine, theirs = program.run.constants, other.run.constants

    def same(a: Any, b: Any) -> bool:
        alike = jax.typeof(a) == jax.typeof(b)
        return a is b or (alike and host_array(a).tobytes() == host_array(b).tobytes())

    shared = [b if same(a, b) else a for a, b in zip(mine, theirs, strict=False)]
    run = dataclasses.replace(program.run, constants=(*shared, *mine[len(shared) :]))
    return dataclasses.replace(program, run=run)


def _warn_of_loops(search: Search, mapped: list[str], programs: list[StudyProgram]) -> None:
    """Whole numbers often set shapes, but a fraction that is looped over comes as a surprise."""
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


def _is_mapped(values: list[Any]) -> bool:
    """Whether a setting has several numbers, and a float can stand for each."""
    numbers = set(filter(is_number, values))
    too_long = any(isinstance(x, int) and abs(x) > _LARGEST_WHOLE for x in numbers)
    return len(numbers) > 1 and not too_long


def _split(points: list[Settings], members: list[int], keys: list[str]) -> list[list[int]]:
    """Gather the points that differ only in numbers under `keys`."""
    parts: dict[frozenset[Any], list[int]] = {}
    for i in members:
        pairs = points[i].items()
        fixed = [(k, None if k in keys and is_number(x) else identity(x)) for k, x in pairs]
        parts.setdefault(frozenset(fixed), []).append(i)
    return list(parts.values())
