"""The problem of a study, and one run of it as a function that JAX can trace."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import jax

from jaxgd._core import checks, in_study, precision
from jaxgd._core.arguments import prepare_args
from jaxgd._core.layout import Layout, takes_key
from jaxgd._core.result import Result
from jaxgd._core.trees import Array, PyTree, total_bytes
from jaxgd._minimize import minimize
from jaxgd._studies.routes import Routes, Takers, picked
from jaxgd._studies.search import Rule, Search
from jaxgd._studies.settings import Settings
from jaxgd._train import is_stream, mean_loss, table_of, train

_SHARED = ("args", "has_aux", "record_every", "record_params", "validation_loss")
_BATCH = ("bounds", "penalty")
_TRAINING = ("batch_size", "epochs", "sampling", "keyed", "state", "trainable", "average")
_VALIDATION = ("validation", "validate_every", "patience")
_STOCHASTIC = (*_TRAINING, "microbatch", "weight", "drop_last", "allow_nan", *_VALIDATION)

_DEFAULT_BATCH_SIZE = 32  # as in `train`
_FEWEST_VALIDATIONS, _MOST_VALIDATIONS = 10, 50


Objective: TypeAlias = Callable[..., PyTree]  # it gives a value, perhaps with a state and an aux


@dataclasses.dataclass(frozen=True, kw_only=True)
class StudyProblem:
    """What all runs of a study share. `options` go to `minimize`, or to `train` with `tables`."""

    fun: Objective
    steps: int | None  # `None` if the options have `epochs`, or the settings have `steps`
    options: dict[str, Any]
    tables: dict[str, PyTree]  # "data" and perhaps "validation"; empty for batch runs
    validation_loss: Objective | None
    validate_every: int | None

    @property
    def scored_on(self) -> str | None:
        """What gives a run its value: "data" or "validation", or `None` for the objective."""
        if not self.tables:
            return "validation" if self.validation_loss else None
        return "validation" if "validation" in self.tables else "data"

    @property
    def batch_size(self) -> int:
        """The rows in a full batch."""
        return checks.count("batch_size", self.options.get("batch_size", _DEFAULT_BATCH_SIZE))

    @property
    def has_budget(self) -> bool:
        """Whether the length of a run is known, with no setting to give it."""
        return self.steps is not None or self.options.get("epochs") is not None

    @property
    def budget(self) -> int:
        """The steps of a run, even if they were given as epochs. Call `on_device` first."""
        return self.steps or checks.count("epochs", self.options["epochs"]) * self._epoch_steps

    @property
    def _epoch_steps(self) -> int:
        drops = bool(self.options.get("drop_last")) and self.options.get("sampling") != "replace"
        return self._batches("data", whole_only=drops)

    @property
    def validation_stride(self) -> int | None:
        """The steps between validations, or `None` if a run is scored only at its end.

        By default, a run validates no more batches than it trains on, within limits. But
        `patience` counts epochs, as in `train`.
        """
        if self.validate_every or "validation" not in self.tables:
            return self.validate_every
        if self.options.get("patience"):
            return self._epoch_steps
        shortest = math.ceil(self.budget / _MOST_VALIDATIONS)
        longest = math.ceil(self.budget / _FEWEST_VALIDATIONS)
        return min(max(shortest, self._batches("validation")), longest)

    def takers(self, x0: PyTree) -> Takers:
        """What can take a setting, beside the rule."""
        given = {"key": self.options.get("keyed"), "state": self.options.get("state") is not None}
        return Takers(
            objective=self.fun,
            start=x0 if takes_key(x0) else None,
            run=("steps", "batch_size") if self.tables else ("steps",),
            reserved=tuple(name for name, is_given in given.items() if is_given),
        )

    def check_settings(self, search: Search) -> None:
        """Refuse a routed search whose runs would have no length, or no common measure."""
        if search.routes.objective and self.validation_loss is None:
            raise ValueError(
                f"the setting {min(search.routes.objective)!r} of {search.name!r} changes the "
                "objective, so its values cannot be compared. Give a validation_loss, which does "
                "not get the setting, to score all runs alike."
            )
        for point in search.points:
            for key, value in picked(point, search.routes.run).items():
                checks.count(f"the setting {key!r} of {search.name!r}", value)
            if not (self.has_budget or "steps" in point):
                either = "steps or epochs" if self.tables else "steps"
                raise TypeError(f"a study needs the budget of each run; give {either}")

    def at(self, point: Settings, routes: Routes) -> "StudyProblem":
        """The problem under those of a point's settings that go to the objective or the run."""
        keywords, own = picked(point, routes.objective), picked(point, routes.run)
        if not (keywords or own):
            return self
        options = self.options | picked(own, ["batch_size"])
        if "steps" in own:
            options.pop("epochs", None)
        fun = functools.partial(self.fun, **keywords) if keywords else self.fun
        steps = own.get("steps", self.steps)
        return dataclasses.replace(self, fun=fun, steps=steps, options=options)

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
        with in_study.tracing():
            if tables:
                result = self._train(rule, layout, x0, seed, tables)
            else:
                result = self._minimize(rule, layout, x0)
        last_params = layout.split(result.last_params) if tables else None
        return dataclasses.replace(
            result, params=layout.split(result.params), last_params=last_params
        )

    def _minimize(self, rule: Rule, layout: Layout, x0: PyTree) -> Result:
        """A batch run. A `validation_loss` scores each of its records, and its end."""
        options: dict[str, Any] = self.options | {"max_steps": self.budget, "tol": 0}
        if (validation_loss := self.validation_loss) is None:
            return minimize(self.fun, x0, rule, **options)

        def score(params: PyTree) -> jax.Array:
            found = validation_loss(layout.merge(params), *options["args"])
            return checks.validation_value(found[0] if isinstance(found, tuple) else found)

        every = options.get("record_every") or math.ceil(self.budget / _MOST_VALIDATIONS)
        options |= {"record_every": every, "record_params": True}
        result = minimize(self.fun, x0, rule, **options)
        history = dataclasses.replace(
            result.history,
            params=result.history.params if self.options.get("record_params") else None,
            validation=jax.lax.map(score, result.history.params),
            validation_step=result.history.step,
        )
        return dataclasses.replace(
            result, value=score(layout.split(result.params)), history=history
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
    if callable(given["validation"]):
        raise TypeError(
            "a study's validation must be held-out arrays; only train takes a function. Give a "
            "function of a batch as validation_loss, or call yours afterwards on the "
            "result.params of each of the study's candidates."
        )
    tables = {name: table for name, table in given.items() if table is not None}
    if checks.optional_count("patience", options.get("patience")) and not (
        every or "validation" in tables
    ):
        raise ValueError("patience was given without validation or validate_every, which it needs")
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
