"""A run's history as plain NumPy columns, and the caller's functions at recorded parameters."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import KeyPath

from jaxgd._core import precision
from jaxgd._core.arguments import prepare_args
from jaxgd._core.result import Result
from jaxgd._core.status import Status
from jaxgd._core.trees import PyTree, is_inexact
from jaxgd._jax.launch import launch
from jaxgd._jax.staging import Staged, stage

POINTS_AT_ONCE = 64  # bounds the memory of an objective over many rows


def recorded_steps(result: Result) -> np.ndarray:
    """The step of each record. Rows that only pad a history made under `jit` are left out."""
    if not isinstance(result, Result):
        raise TypeError(f"result must be a jaxgd.Result, got {type(result).__name__}")
    step = np.asarray(result.history.step)
    if step.ndim != 1:
        raise ValueError(
            f"result holds a batch of runs, of shape {step.shape[:-1]}; "
            "pick one with jax.tree.map(lambda x: x[i], result)"
        )
    return step[: 1 + int(np.sum(np.logical_and.accumulate(np.diff(step) > 0)))]


def divergence_note(result: Result) -> str | None:
    """Words for a legend if the run diverged."""
    diverged = result.status == Status.DIVERGED
    return f"diverged at step {int(result.steps):,}" if diverged else None


@dataclasses.dataclass(frozen=True)
class Trajectory:
    """The recorded parameters of a run, each record flattened to a row of `points`.

    `names` label the columns, and `answer` is the row of the result's own `params`.
    """

    step: np.ndarray
    points: np.ndarray
    names: list[str]
    answer: np.ndarray
    _template: PyTree
    _recorded: list[bool]  # for each leaf of `_template`, whether it is in the rows

    def evaluate(
        self,
        fun: Callable[..., jax.Array],
        points: np.ndarray,
        args: tuple[PyTree, ...],
        columns: np.ndarray | slice = slice(None),
    ) -> np.ndarray:
        """`fun(params, *args)` at each row of `points`, in the run's precision.

        A row takes the place of these `columns` of the answer.
        """
        leaves = jax.tree.leaves(self._template)
        with precision.scope(any(is_inexact(x) and precision.is_wide(x.dtype) for x in leaves)):
            given, rows, answer = prepare_args(args), jnp.array(points), jnp.array(self.answer)
            staged = stage(
                lambda row: fun(self._unflatten(answer.at[columns].set(row)), *given),
                jax.ShapeDtypeStruct(rows.shape[1:], rows.dtype),
            )
            return np.asarray(launch(_at_each, staged, rows)).astype(float)

    def _unflatten(self, row: jax.Array) -> PyTree:
        """The parameters that a row of `points` stands for."""
        leaves = [jnp.asarray(x) if is_inexact(x) else x for x in jax.tree.leaves(self._template)]
        used = 0
        for i in np.flatnonzero(self._recorded):
            like = leaves[i]
            values, used = row[used : used + like.size], used + like.size
            if jnp.iscomplexobj(like):
                values, used = values + 1j * row[used : used + like.size], used + like.size
            leaves[i] = values.reshape(like.shape).astype(like.dtype)
        return jax.tree.unflatten(jax.tree.structure(self._template), leaves)


def _at_each(fun: Staged, rows: jax.Array) -> jax.Array:
    return jax.lax.map(fun, rows, batch_size=min(POINTS_AT_ONCE, len(rows)))


def trajectory_of(result: Result, names: Sequence[object] | None = None) -> Trajectory:
    """Flatten `result.history.params`. A complex leaf gives its real, then its imaginary parts."""
    step = recorded_steps(result)
    if result.history.params is None:
        raise ValueError("this picture needs the parameters' history; run with record_params=True")
    records = dict(jax.tree.leaves_with_path(result.history.params))
    recorded, columns, labels = [], [], []
    for key, leaf in jax.tree.leaves_with_path(result.params):
        rows = records.get(key, 0)
        recorded.append(is_inexact(leaf) and np.ndim(rows) == leaf.ndim + 1)
        if not recorded[-1]:
            continue
        table = np.concatenate([np.asarray(rows)[: len(step)], np.asarray(leaf)[None]])
        table = table.reshape(len(table), leaf.size)
        entries = _entry_names(key, leaf.shape)
        if np.iscomplexobj(table):
            columns += [table.real, table.imag]
            labels += [f"{part} {entry}" for part in ("Re", "Im") for entry in entries]
        else:
            columns.append(table)
            labels += entries
    if names is not None:
        if isinstance(names, str) or len(names) != len(labels):
            raise ValueError(f"names must hold {len(labels)} labels, one a number; got {names!r}")
        labels = list(map(str, names))
    table = np.concatenate([column.astype(float) for column in columns], axis=1)
    return Trajectory(
        step=step,
        points=table[:-1],
        names=labels,
        answer=table[-1],
        _template=result.params,
        _recorded=recorded,
    )


def leaf_name(key: KeyPath, otherwise: str) -> str:
    """A leaf's path with dots, or `otherwise` for a tree that is one leaf."""
    return jax.tree_util.keystr(key, simple=True, separator=".") or otherwise


def _entry_names(key: KeyPath, shape: tuple[int, ...]) -> list[str]:
    name = leaf_name(key, "params")
    name = f"params[{name}]" if name.isdigit() else name
    return [name + (str(list(index)) if index else "") for index in np.ndindex(shape)]
