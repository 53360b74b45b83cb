"""A transformed run with `patience`, as a study makes it. It ends as an eager run does."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxgd._core.lanes import any_lane
from jaxgd._core.optax_rule import steps_since_update
from jaxgd._core.result import Result
from jaxgd._core.status import Cause
from jaxgd._core.trees import Array, PyTree, select
from jaxgd._train.data.order import Order
from jaxgd._train.data.table import Table
from jaxgd._train.scoring import Score
from jaxgd._train.settings import Settings
from jaxgd._train.state import Point
from jaxgd._train.stepper import Stepper
from jaxgd._train.traced import TracedRun, Validate, _Scanned


class _Best(NamedTuple):
    """The lowest validation so far. Its value is NaN until there has been a finite one."""

    value: jax.Array
    step: jax.Array
    point: Point
    rule_state: list[jax.Array]


class _Watch(NamedTuple):
    """A run as it was at its last validation that counts, which is that of `step`."""

    step: jax.Array
    carry: _Scanned
    best: _Best
    checks_since_best: jax.Array


class PatientRun(TracedRun):
    """Takes steps until every lane has run out of patience, and keeps what each had by then.

    A lane that has ended is not frozen, but goes on unwatched. So all lanes share their count of
    steps, and a `cond` on that count in the rule remains a branch.
    """

    def __init__(
        self, stepper: Stepper, table: Table, order: Order, words: Array, settings: Settings
    ) -> None:
        super().__init__(stepper, table, order, words, settings)
        assert settings.patience and settings.validate_every
        self._patience, self._validate_every = settings.patience, settings.validate_every

    def execute(self, validate: Validate | None) -> Result:
        """Take the run's steps, until `patience` validations in a row bring no improvement."""
        assert validate is not None
        first, zero, patience = self._first_carry(), jnp.int32(0), self._patience
        origin = self._stepper.origin()
        score = validate(origin)
        best = _Best(_finite_or_nan(score.value), zero, origin, first.state.rule_state)
        unscored = jax.tree.map(lambda x: jnp.full_like(x, jnp.nan), score)

        def take_period(both: tuple[_Scanned, _Watch], step: jax.Array) -> tuple[PyTree, Score]:
            live, watch = both
            goes_on = (watch.checks_since_best < patience) & (watch.carry.failed_at > self._total)

            def advance() -> tuple[PyTree, Score]:
                new, score = self._take_period(validate, live, step)
                assert score is not None
                watched = self._after_validation(watch, new, score.value)
                return (new, select(goes_on, watched, watch)), select(goes_on, score, unscored)

            return lax.cond(any_lane(goes_on), advance, lambda: (both, unscored))

        firsts = jnp.arange(0, self._total, self._period, dtype=jnp.int32)
        (_, watch), scores = lax.scan(take_period, (first, _Watch(zero, first, best, zero)), firsts)
        # As in a transformed `minimize`, the history repeats its last record to the end.
        records = watch.carry.records
        rows = jnp.minimum(jnp.arange(len(records.columns.step)), records.used - 1)
        records = records._replace(columns=jax.tree.map(lambda x: x[rows], records.columns))
        result = self._result(first.state, watch.carry._replace(records=records), validate, scores)
        return self._at_best(result, watch, watch.checks_since_best >= patience)

    def _after_validation(self, watch: _Watch, carry: _Scanned, value: jax.Array) -> _Watch:
        """What is known once a period has led to `carry`, whose point has this score."""
        stepper, steps = self._stepper, jnp.minimum(self._period, self._total - watch.step)
        step, is_sound = watch.step + steps, carry.failed_at > self._total
        is_best = is_sound & (value < jnp.fmin(watch.best.value, jnp.inf))
        here = _Best(value, step, stepper.point(carry.state), carry.state.rule_state)
        has_updated = steps_since_update(stepper.rule_state_of(carry.state.rule_state)) < steps
        # The validation that closes a run between two that are due cannot end it.
        counts = is_sound & has_updated & (step % self._validate_every == 0)
        checks = jnp.where(is_best, 0, watch.checks_since_best + counts)
        return _Watch(step, carry, select(is_best, here, watch.best), checks)

    def _at_best(self, result: Result, watch: _Watch, has_run_out: jax.Array) -> Result:
        """`result`, cut off where the run ended, and with its best point if that came earlier."""
        stepper, best, layout = self._stepper, watch.best, self._stepper.step.loss.layout
        is_refused = result.cause >= Cause.BAD_START
        cause = jnp.where(has_run_out & ~is_refused, int(Cause.PATIENCE), result.cause)
        steps = jnp.minimum(result.steps, watch.step)
        last_record = watch.carry.records.used - 1
        evaluations = jnp.where(
            has_run_out, result.history.evaluations[last_record], result.evaluations
        )
        has_best = ~jnp.isnan(best.value)
        params, state, value, rule_state = select(
            has_best,
            (*stepper.trees_of(best.point), best.value, stepper.rule_state_of(best.rule_state)),
            (layout.split(result.params), result.state, result.value, result.rule_state),
        )
        return dataclasses.replace(
            result,
            params=layout.merge(params),
            state=state,
            value=value,
            rule_state=rule_state,
            cause=cause,
            steps=steps,
            evaluations=evaluations,
            worsened=result.worsened & ~(has_best & (best.step < steps)),
        )


def _finite_or_nan(value: jax.Array) -> jax.Array:
    return jnp.where(value < jnp.inf, value, jnp.nan)
