"""The problem of a study, and one run of it as a function that JAX can trace."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxgd._core import checks, precision
from jaxgd._core.arguments import prepare_args
from jaxgd._core.layout import Layout
from jaxgd._core.result import Result
from jaxgd._core.trees import PyTree, is_inexact, total_bytes
from jaxgd._minimize import minimize
from jaxgd._train import is_stream, table_of, train

_SHARED = ("args", "has_aux", "record_every", "record_params")
_BATCH = ("bounds", "penalty")
_TRAINING = ("batch_size", "epochs", "sampling", "keyed", "state", "trainable", "average")
_VALIDATION = ("validation", "validation_loss", "validate_every")
_STOCHASTIC = (*_TRAINING, "microbatch", "drop_last", "allow_nan", *_VALIDATION)

_SCORED_ROWS = 1024  # at once
_FEWEST_VALIDATIONS, _MOST_VALIDATIONS = 10, 50


@dataclasses.dataclass(frozen=True)
class StudyProblem:
    """`options` go to `minimize`, or to `train` if there are `tables`."""

    fun: Callable[..., Any]
    steps: int | None
    options: dict[str, Any]
    tables: dict[str, PyTree]  # "data", and perhaps "validation"
    validation_loss: Callable[..., Any] | None
    validate_every: int | None

    @property
    def scored_on(self) -> str | None:
        return next(reversed(self.tables), None)

    @property
    def batch_size(self) -> int:
        return checks.count("batch_size", self.options.get("batch_size", 32))

    @property
    def budget(self) -> int:
        """The steps of a run, even if they were given as epochs. Call `on_device` first."""
        if self.steps:
            return self.steps
        drops = self.options.get("drop_last") and self.options.get("sampling") != "replace"
        return checks.count("epochs", self.options["epochs"]) * self._batches("data", drops)

    def on_device(self) -> "StudyProblem":
        """A copy with its arrays checked and moved, once for all runs. Call it in the scope."""
        tables = {}
        for name, given in self.tables.items():
            table = table_of(given, name)
            if any(table.schema.sparse):
                raise TypeError(
                    f"a study needs dense {name}; convert its sparse matrix with toarray"
                )
            remedy = "study a sample of its rows"
            checks.fits_in_memory(f"a copy of {name}", total_bytes(table.leaves), remedy)
            table.check_values(self.options.get("allow_nan", False))
            tables[name] = table.schema.structure.unflatten(table.on_device().leaves)
        options = self.options | {"args": prepare_args(self.options.get("args", ()))}
        return dataclasses.replace(self, options=options, tables=tables)

    def run(self, rule: Any, layout: Layout, params: PyTree, seed: Any, tables: PyTree) -> Result:
        """A run from `params`. Its result holds only the leaves that were optimised."""
        x0, options = layout.merge(params), self.options
        if tables:
            options = options | {"steps": self.steps, "seed": seed}
            scored = tables.get("validation", tables["data"])
            if every := self.validation_stride:
                options |= {"validation": scored, "validation_loss": self.validation_loss}
                options |= {"validate_every": every}
            result = train(self.fun, x0, tables["data"], rule, **options)
            if not every:
                result = dataclasses.replace(result, value=self._mean_loss(result, scored))
        else:
            assert self.steps is not None
            result = minimize(self.fun, x0, rule, max_steps=self.steps, tol=0, **options)
        last_params = layout.split(result.last_params) if tables else None
        return dataclasses.replace(
            result, params=layout.split(result.params), last_params=last_params
        )

    def _batches(self, name: str, whole_only: Any = False) -> int:
        rows = len(jax.tree.leaves(self.tables[name])[0])
        size = min(rows, self.batch_size)
        return rows // size if whole_only else -(-rows // size)

    @property
    def validation_stride(self) -> int | None:
        """By default, a run validates no more batches than it trains on, within limits."""
        if self.validate_every or "validation" not in self.tables:
            return self.validate_every
        shortest, longest = (-(-self.budget // n) for n in (_MOST_VALIDATIONS, _FEWEST_VALIDATIONS))
        return min(max(shortest, self._batches("validation")), longest)

    def _mean_loss(self, result: Result, table: PyTree) -> jax.Array:
        """The loss over all rows, in batches of the size that the run used, weighted by rows."""
        state = {} if result.state is None else {"state": result.state}
        # As in `train`, a frozen leaf is a JAX array too, so that a batch can index it.
        params = jax.tree.map(lambda x: jnp.asarray(x) if is_inexact(x) else x, result.params)

        def loss(batch: PyTree) -> jax.Array:
            fun = self.validation_loss or self.fun
            value = fun(params, batch, *self.options["args"], **state)
            with_metrics = self.validation_loss and isinstance(value, tuple)
            has_aux = with_metrics or (not self.validation_loss and self.options.get("has_aux"))
            return checks.validation_value(value[0] if has_aux else value)

        rows = len(jax.tree.leaves(table)[0])
        size = min(rows, self.batch_size)
        count, left_over = divmod(rows, size)
        batches = jax.tree.map(
            lambda x: x[: count * size].reshape(count, size, *x.shape[1:]), table
        )
        at_once = min(count, max(1, _SCORED_ROWS // size))
        mean = jax.lax.map(loss, batches, batch_size=at_once).mean()
        if not left_over:
            return mean
        share = left_over / rows
        return (1 - share) * mean + share * loss(jax.tree.map(lambda x: x[-left_over:], table))


def problem_of(fun: Any, steps: Any, data: Any, options: dict[str, Any]) -> StudyProblem:
    checks.host_only(**{"a study": precision.under_transformation()})
    checks.function("fun", fun)
    _check_names(options, stochastic=data is not None)
    if steps is None and options.get("epochs") is None:
        either = "steps or epochs" if data is not None else "steps"
        raise TypeError(f"a study needs the budget of each run; give {either}")
    options = dict(options)
    validation_loss = options.pop("validation_loss", None)
    if validation_loss is not None:
        checks.function("validation_loss", validation_loss)
    elif options.get("keyed") or options.get("state") is not None:
        raise ValueError(
            "validation_loss is required with keyed or state: it scores the runs, and should run "
            "the model in inference mode, with no dropout and no update of the state"
        )
    every = checks.optional_count("validate_every", options.pop("validate_every", None))
    given = {"data": data, "validation": options.pop("validation", None)}
    tables = {name: table for name, table in given.items() if table is not None}
    for name, table in tables.items():
        if is_stream(table):
            raise TypeError(
                f"{name} must be a pytree of arrays, so that every run sees the same batches; "
                f"got {type(table).__name__}"
            )
    return StudyProblem(
        fun, checks.optional_count("steps", steps), options, tables, validation_loss, every
    )


def _check_names(options: dict[str, Any], stochastic: bool) -> None:
    known = (*_SHARED, *(_STOCHASTIC if stochastic else _BATCH))
    for name in options:
        if name in known:
            continue
        if name in _STOCHASTIC:
            raise ValueError(f"{name} was given without data, which it needs")
        if name in _BATCH:
            raise ValueError(f"{name} is for batch runs, so it cannot be given with data")
        raise TypeError(f"a study has no option {name!r}; its runs take {', '.join(known)}")
