"""What every batch method works on, and what it offers to the loops."""

import dataclasses
import enum
from collections.abc import Callable
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxgd._core.trees import PyTree, is_key_dtype, static
from jaxgd._jax.hosting import outlined
from jaxgd._jax.staging import Staged
from jaxgd._jax.two_programs import TwoPrograms
from jaxgd._jax.zero_products import may_have_nan_slope, with_zero_products
from jaxgd._minimize.flow import Flow

# A method's `cause` when it wants `examine`, `look_closely` or `next_round` called next. No caller
# sees them.
EXAMINE, LOOK_CLOSELY, NEXT_ROUND = 1, 2, 3


class Goal(enum.Enum):
    """What `tol` asks for."""

    PRECISION = enum.auto()  # `None`: a minimum, by the optimality test
    GRADIENT = enum.auto()  # a number: a gradient no larger than that
    BUDGET = enum.auto()  # 0: all of `max_steps`


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class StagedPenalty:
    """A traced penalty: `value(params)`, and `prox(params, steps)` with a step for each entry.

    `even_out(steps)` gives the nearest shorter steps for which `prox` is right. Without it, `prox`
    is the caller's own and takes one scalar step.
    """

    value: Staged
    prox: Staged
    even_out: Staged | None
    is_elementwise: bool = static()

    def apart(self, fun: Staged) -> Callable[..., PyTree]:
        """One of the three functions, to be compiled by itself unless it is plain arithmetic."""
        return fun if self.is_elementwise else outlined(fun)


class Objective(Protocol):
    """A `Staged` function of the params that gives `(value, aux)`, or a pytree built on some."""

    @property
    def out_shape(self) -> PyTree: ...

    def __call__(self, params: PyTree, /) -> tuple[jax.Array, PyTree]: ...


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class CompositeProblem:
    """A smooth objective, with bounds and a penalty that need not be smooth.

    Each side of `bounds` is a tree like the params.
    """

    objective: Objective
    bounds: tuple[PyTree, PyTree] | None
    penalty: StagedPenalty | None

    def value(self, params: PyTree) -> jax.Array:
        """The value of the smooth part alone."""
        return outlined(self.objective)(params)[0]

    def aux(self, params: PyTree) -> PyTree:
        """What the objective returns beside its value, if anything."""
        return None if self.objective.out_shape[1] is None else outlined(self.objective)(params)[1]

    def evaluate(self, params: PyTree) -> tuple[jax.Array, PyTree, PyTree]:
        """The smooth part's value, its gradient as JAX gives it, and the metrics."""

        @outlined
        def evaluate(params: PyTree) -> tuple[jax.Array, PyTree, PyTree]:
            (value, aux), grad = jax.value_and_grad(self.objective, has_aux=True)(params)
            return value, grad, metrics_of(aux)

        return evaluate(params)

    def guarded(self, derivative: Callable[..., PyTree]) -> Callable[..., PyTree]:
        """A derivative of the objective, with 0 where JAX's 0 * inf would make it NaN."""
        # The pullback of two programs was guarded when it was staged.
        functions = jax.tree.leaves(
            self.objective, is_leaf=lambda x: isinstance(x, Staged | TwoPrograms)
        )
        in_doubt = may_have_nan_slope([x for x in functions if isinstance(x, Staged)])
        return with_zero_products(derivative) if in_doubt else derivative

    def with_penalty(self, value: jax.Array, params: PyTree) -> jax.Array:
        """The smooth part's `value`, plus the penalty at `params`."""
        if self.penalty is None:
            return value
        return value + self.penalty.apart(self.penalty.value)(params).astype(value.dtype)

    def clip(self, params: PyTree) -> PyTree:
        """The nearest params within the bounds."""
        return params if self.bounds is None else jax.tree.map(clip, params, *self.bounds)


def clip(x: jax.Array, lower: jax.Array, upper: jax.Array) -> jax.Array:
    """`x` within its bounds. Unlike `jnp.clip`, it does not halve the derivative on a bound.

    An entry between equal bounds follows them, even where nothing pushes it against either.
    """
    return jnp.where(x > upper, upper, jnp.where((x < lower) | (lower == upper), lower, x))


def held(x: jax.Array, grad: jax.Array, lower: jax.Array, upper: jax.Array) -> jax.Array:
    """Which entries lie on a bound that the gradient pushes them against."""
    return ((x <= lower) & (grad > 0)) | ((x >= upper) & (grad < 0))


def metrics_of(aux: PyTree) -> PyTree:
    """The scalars of `aux`, which go into the history."""

    def keep(x: jax.Array) -> jax.Array | None:
        return x if x.ndim == 0 and not is_key_dtype(x.dtype) else None

    metrics = jax.tree.map(keep, aux)
    return metrics if jax.tree.leaves(metrics) else None


class Iterate(NamedTuple):
    """A method's answer so far. `value` includes the penalty; `cause` is 0 while it can go on."""

    params: PyTree
    value: jax.Array
    grad_norm: jax.Array
    metrics: PyTree
    evaluations: jax.Array
    cause: jax.Array
    state: PyTree  # the method's own


class Method(Protocol):
    """An algorithm, as a pytree of pure functions.

    The loops add the budget, `stop`, a numeric `tol` and the history.
    """

    @property
    def problem(self) -> CompositeProblem: ...

    @property
    def goal(self) -> Goal: ...

    @property
    def examines(self) -> bool:
        """Whether `cause` can ever be `EXAMINE` or `LOOK_CLOSELY`."""

    @property
    def descends(self) -> bool:
        """Whether the method is meant never to raise the value."""

    def first_rule_state(self, params: PyTree) -> PyTree:
        """The state of a new run, and so the pattern for one that is handed in."""

    def init(self, params: PyTree, rule_state: PyTree) -> Iterate:
        """The iterate of step 0. `rule_state` is `None`, or that of an earlier run."""

    def step(self, iterate: Iterate, last: jax.Array, flow: Flow) -> Iterate:
        """One step; `last` says that the budget ends with it."""

    def examine(self, iterate: Iterate, last: jax.Array) -> Iterate:
        """Run the optimality test. It changes the cause and the state, never the point."""

    def look_closely(self, iterate: Iterate) -> Iterate:
        """Run the part of the test that only a doubtful point needs. It too keeps the point."""

    def rule_state(self, iterate: Iterate) -> PyTree:
        """What a later run needs in order to go on from `iterate.params`."""

    def findings(self, iterate: Iterate, params: PyTree) -> dict[str, PyTree]:
        """The fields of a `Result` at `params` that only this method can fill."""


def first_that_holds(*cases: tuple[ArrayLike, ArrayLike], otherwise: ArrayLike) -> jax.Array:
    """The cause of the first `(condition, cause)` whose condition is true."""
    chosen = jnp.asarray(otherwise, jnp.int32)
    for condition, cause in reversed(cases):
        chosen = jnp.where(condition, jnp.asarray(cause, jnp.int32), chosen)
    return chosen
