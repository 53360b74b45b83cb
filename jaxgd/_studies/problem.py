"""The problem of a study, and one run of it as a function that JAX can trace."""

import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import jax

from jaxgd._core import checks, precision
from jaxgd._core.arguments import prepare_args
from jaxgd._core.layout import Layout
from jaxgd._core.result import Result
from jaxgd._core.trees import Array, PyTree, total_bytes
from jaxgd._minimize import minimize
from jaxgd._studies.search import Rule
from jaxgd._train import is_stream, mean_loss, table_of, train

_SHARED = ("args", "has_aux", "record_every", "record_params")
_BATCH = ("bounds", "penalty")
_TRAINING = ("batch_size", "epochs", "sampling", "keyed", "state", "trainable", "average")
_VALIDATION = ("validation", "validation_loss", "validate_every")
_STOCHASTIC = (*_TRAINING, "microbatch", "weight", "drop_last", "allow_nan", *_VALIDATION)

_DEFAULT_BATCH_SIZE = 32  # as in `train`
_FEWEST_VALIDATIONS, _MOST_VALIDATIONS = 10, 50


Objective: TypeAlias = Callable[..., PyTree]  # it gives a value, perhaps with a state and an aux


@dataclasses.dataclass(frozen=True, kw_only=True)
class StudyProblem:
    """What all runs of a study share. `options` go to `minimize`, or to `train` with `tables`."""

    fun: Objective
    steps: int | None  # `None` if the options have `epochs`
    options: dict[str, Any]
    tables: dict[str, PyTree]  # "data" and perhaps "validation"; empty for batch runs
    validation_loss: Objective | None
    validate_every: int | None

    @property
    def scored_on(self) -> str | None:
        """The name of the table that gives a run its value, if there is any."""
        if not self.tables:
            return None
        return "validation" if "validation" in self.tables else "data"

    @property
    def batch_size(self) -> int:
        """The rows in a full batch."""
        return checks.count("batch_size", self.options.get("batch_size", _DEFAULT_BATCH_SIZE))

    @property
    def budget(self) -> int:
        """The steps of a run, even if they were given as epochs. Call `on_device` first."""
        if self.steps:
            return self.steps
        drops = bool(self.options.get("drop_last")) and self.options.get("sampling") != "replace"
        epochs = checks.count("epochs", self.options["epochs"])
        return epochs * self._batches("data", whole_only=drops)

    @property
    def validation_stride(self) -> int | None:
        """The steps between validations, or `None` if a run is scored only at its end.

        By default, a run validates no more batches than it trains on, within limits.
        """
        if self.validate_every or "validation" not in self.tables:
            return self.validate_every
        shortest = math.ceil(self.budget / _MOST_VALIDATIONS)
        longest = math.ceil(self.budget / _FEWEST_VALIDATIONS)
        return min(max(shortest, self._batches("validation")), longest)

    def on_device(self) -> "StudyProblem":
        """A copy with its arrays checked and moved, once for all runs. Call it in the scope."""
        tables = {name: self._on_device(name) for name in self.tables}
        options = self.options | {"args": prepare_args(self.options.get("args", ()))}
        return dataclasses.replace(self, options=options, tables=tables)

    def _on_device(self, name: str) -> PyTree:
        table = table_of(self.tables[name], name)
        if any(table.schema.sparse):
            raise TypeError(f"a study needs dense {name}; convert its sparse matrix with toarray")
        remedy = "study a sample of its rows"
        checks.fits_in_memory(f"a copy of {name}", total_bytes(table.leaves), remedy)
        table.check_values(self.options.get("allow_nan", False))
        return table.schema.batch(table.on_device().leaves)

    def run(
        self, rule: Rule, layout: Layout, params: PyTree, seed: Array, tables: dict[str, PyTree]
    ) -> Result:
        """A run from `params`. Its result holds only the leaves that were optimised."""
        x0 = layout.merge(params)
        if tables:
            result = self._train(rule, layout, x0, seed, tables)
        else:
            result = minimize(self.fun, x0, rule, max_steps=self.budget, tol=0, **self.options)
        last_params = layout.split(result.last_params) if tables else None
        return dataclasses.replace(
            result, params=layout.split(result.params), last_params=last_params
        )

    def _train(
        self, rule: Rule, layout: Layout, x0: PyTree, seed: Array, tables: dict[str, PyTree]
    ) -> Result:
        """A stochastic run, whose value is its mean loss over all of the table that scores it."""
        options: dict[str, Any] = {**self.options, "steps": self.steps, "seed": seed}
        scored = tables.get("validation", tables["data"])
        if every := self.validation_stride:
            options |= {"validation": scored, "validation_loss": self.validation_loss}
            return train(self.fun, x0, tables["data"], rule, validate_every=every, **options)
        result = train(self.fun, x0, tables["data"], rule, **options)
        value = mean_loss(
            self.fun,
            result,
            scored,
            layout=layout,
            batch_size=self.batch_size,
            args=options["args"],
            has_aux=options.get("has_aux", False),
            weight=options.get("weight"),
            validation_loss=self.validation_loss,
        )
        return dataclasses.replace(result, value=value)

    def _batches(self, name: str, whole_only: bool = False) -> int:
        """How many batches a pass over a table has."""
        rows = len(jax.tree.leaves(self.tables[name])[0])
        size = min(rows, self.batch_size)
        return rows // size if whole_only else math.ceil(rows / size)


def problem_of(
    fun: Objective, steps: int | None, data: PyTree, options: dict[str, Any]
) -> StudyProblem:
    """Check the arguments of a study that all of its runs share."""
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
        fun=fun,
        steps=checks.optional_count("steps", steps),
        options=options,
        tables=tables,
        validation_loss=validation_loss,
        validate_every=every,
    )


def _check_names(names: Iterable[str], stochastic: bool) -> None:
    """Refuse an option that this kind of run does not take."""
    known = (*_SHARED, *(_STOCHASTIC if stochastic else _BATCH))
    for name in names:
        if name in known:
            continue
        if name in _STOCHASTIC:
            raise ValueError(f"{name} was given without data, which it needs")
        if name in _BATCH:
            raise ValueError(f"{name} is for batch runs, so it cannot be given with data")
        raise TypeError(f"a study has no option {name!r}; its runs take {', '.join(known)}")
