"""The seeds of a study and the start of each, which every rule shares."""

import dataclasses
import itertools
from collections.abc import Hashable, Sequence
from typing import cast

import jax
import numpy as np

from jaxgd._core import checks
from jaxgd._core.layout import Layout, layout_of, takes_key
from jaxgd._core.trees import PyTree, is_array
from jaxgd._studies.scores import FEWEST_TEST_SEEDS
from jaxgd._studies.settings import Settings, describe, identity
from jaxgd._studies.spaces import MAX_RUNS

TEST_SEEDS = 10


@dataclasses.dataclass(frozen=True)
class Starts:
    """Starts that differ only in the leaves that are optimised, so that `vmap` can map them."""

    layout: Layout
    params: dict[int, PyTree]  # by seed

    @property
    def first(self) -> PyTree:
        """The params of the first seed."""
        return next(iter(self.params.values()))


def seeds_of(seeds: int | Sequence[int]) -> list[int]:
    """The seeds, from a count or from the seeds themselves."""
    is_count = not isinstance(seeds, list | tuple | range) and np.ndim(seeds) == 0
    given = range(checks.count("seeds", seeds)) if is_count else cast(Sequence[int], seeds)
    if not 0 < len(given) <= MAX_RUNS:
        raise ValueError(f"seeds must give from 1 to {MAX_RUNS:,} seeds, got {len(given):,}")
    chosen = [checks.count("seeds", seed, minimum=0) for seed in given]
    if len(set(chosen)) < len(chosen):
        raise ValueError(f"seeds must all differ, got {chosen}")
    return chosen


def unused_seeds(count: int, seeds: list[int]) -> list[int]:
    """The test seeds: the lowest numbers that are not among `seeds`."""
    count = checks.count("test_seeds", count, minimum=0)
    if count and not FEWEST_TEST_SEEDS <= count <= MAX_RUNS:
        raise ValueError(
            f"test_seeds must be 0, or from {FEWEST_TEST_SEEDS} to {MAX_RUNS:,}, since fewer give "
            f"no 95% interval; got {count:,}"
        )
    used = set(seeds)
    return list(itertools.islice((x for x in itertools.count() if x not in used), count))


def starts_by_point(
    x0: PyTree, seeds: list[int], trainable: PyTree, points: list[Settings]
) -> list[list[Starts]]:
    """The starts for each of these keywords of `x0`. Equal keywords share theirs."""
    found: dict[Hashable, list[Starts]] = {}
    keys = [frozenset((key, identity(x)) for key, x in point.items()) for point in points]
    for key, point in zip(keys, points, strict=True):
        if key not in found:
            found[key] = _starts_of(x0, seeds, trainable, point)
    if len({starts[0].layout.float64 for starts in found.values()}) > 1:
        raise ValueError(
            "x0 is in float64 for some settings and not for others, but a study has one precision; "
            "make a study for each"
        )
    return [found[key] for key in keys]


def mapped_together(by_point: dict[int, list[Starts]]) -> list[dict[int, Starts]]:
    """Gather the starts of the points that one program can serve, since they differ in no shape."""
    by_seeds: dict[tuple[int, ...], list[dict[int, Starts]]] = {}
    for point, all_starts in by_point.items():
        for starts in all_starts:
            kinds = by_seeds.setdefault(tuple(starts.params), [])
            for kind in kinds:
                if _can_be_mapped_together(next(iter(kind.values())).layout, starts.layout):
                    kind[point] = starts
                    break
            else:
                kinds.append({point: starts})
    return [kind for kinds in by_seeds.values() for kind in kinds]


def _starts_of(x0: PyTree, seeds: list[int], trainable: PyTree, keywords: Settings) -> list[Starts]:
    """The start of each seed, drawn as the caller would draw it for a run made alone."""
    given = "".join(f", {key}={describe(x)}" for key, x in keywords.items())
    found: list[Starts] = []
    fixed = None if takes_key(x0) else layout_of(x0, trainable)
    for seed in seeds:
        layout = fixed or layout_of(x0(jax.random.key(seed), **keywords), trainable)
        pairs = zip(layout.leaves, layout.optimised, strict=True)
        params = layout.treedef.unflatten(np.asarray(x) if chosen else None for x, chosen in pairs)
        checks.finite("x0" if fixed else f"x0(key({seed}){given})", params)
        if not found or not _can_be_mapped_together(found[-1].layout, layout):
            found.append(Starts(layout, {}))
        found[-1].params[seed] = params
    return found


def _can_be_mapped_together(a: Layout, b: Layout) -> bool:
    if a is b:
        return True
    same_tree = (a.treedef, a.optimised) == (b.treedef, b.optimised)
    return same_tree and all(map(_leaves_match, a.leaves, b.leaves, a.optimised))


def _leaves_match(x: PyTree, y: PyTree, is_optimised: bool) -> bool:
    """Whether optimised leaves have one shape and dtype, or other leaves one value."""
    if is_optimised:
        return (x.shape, x.dtype) == (y.shape, y.dtype)
    if isinstance(x, int | float | str) or (is_array(x) and isinstance(x.dtype, np.dtype)):
        return type(x) is type(y) and np.array_equal(x, y)
    return x is y
