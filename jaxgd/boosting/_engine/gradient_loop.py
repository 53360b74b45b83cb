"""Boosting for any family and any learners, with the gradient of every row at every step."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgd._core import hardware
from jaxgd._core.trees import total_bytes
from jaxgd._jax.launch import launch
from jaxgd._jax.open_loops import has_open_loop
from jaxgd._jax.xla_options import PASS_OPTIONS, XlaOptions
from jaxgd.boosting._engine.backtracking import once_done
from jaxgd.boosting._engine.log import Log, Summary, empty_buffer, write_row
from jaxgd.boosting._engine.mandatory import Mandatory, refit_mandatory
from jaxgd.boosting._engine.parts import Parts, lines_of
from jaxgd.boosting._engine.scoring import ScoringWeights, WeightedFields
from jaxgd.boosting._engine.shortlist import Bound, Shortlist
from jaxgd.boosting._engine.state import Search, State
from jaxgd.boosting._engine.step import best_fit, joint_step, step_along
from jaxgd.boosting._engine.step_length import StepLength
from jaxgd.boosting._engine.strides import PartStrides, Remainder, strides_of_predictor
from jaxgd.families._base import Family
from jaxgd.families._joint import Joint
from jaxgd.families._sample import Sample

SHORTLIST = 32
SHORTLIST_GROWTH = 4
SHORTEST_RUN = 5  # steps; a bound that lasts no longer calls for a full pass
SMALLEST_TO_SKIP = 2**17  # entries of X; below this a full pass costs less than a launch
QUICK_PASS_BYTES = 2**29  # an accelerator reads these in the time of a few waits for the host


class Problem(NamedTuple):
    """What stays the same through a fit.

    `barred` marks, as predictors by learners, those that each predictor lacks.
    """

    family: Family
    sample: Sample
    rule: StepLength
    rate: np.float64
    mandatory: Mandatory | None
    barred: np.ndarray | None


class Carry(NamedTuple):
    """What one turn of the compiled loop hands to the next.

    `mandatory` holds the coefficients of the mandatory columns. `is_certain` turns false when a
    learner outside the shortlist might have won.
    """

    state: State
    mandatory: jax.Array
    log: jax.Array
    taken: jax.Array
    is_certain: jax.Array


class GradientLoop:
    """Launches the compiled steps, and renews, lengthens or drops the shortlist between them."""

    strides: PartStrides | None = None

    def __init__(
        self,
        problem: Problem,
        parts: Parts,
        f: np.ndarray,
        scoring: ScoringWeights | None,
        cpu_options: XlaOptions,
    ) -> None:
        family = problem.family
        sample, mandatory = jax.device_put((problem.sample, problem.mandatory))
        self._problem = problem._replace(sample=sample, mandatory=mandatory)
        self._parts, self._scoring, self._cpu_options = parts, scoring, cpu_options
        self._state, self._mandatory = problem.rule.start(family, sample, f), np.zeros(0)
        if mandatory is not None:
            self._state, self._mandatory = sample.launch(
                refit_mandatory, family, sample, mandatory, self._state
            )
        self.first_risk = float(self._state.risk)
        self.first_nuisance = np.asarray(self._state.nuisance)
        self.first_mandatory = np.asarray(self._mandatory)
        self._step = 0
        self._shortlist = Shortlist(lines_of(parts), sample.share, cpu_options)
        self._shortlist_size, self._is_listed, self._listed_at = SHORTLIST, False, 0
        self._full_passes_until = 0 if _gains_by_shortlist(parts, f) else np.inf

    @property
    def f(self) -> jax.Array:
        """The fit so far."""
        return self._state.f

    def advance(self, count: int) -> Log:
        """Take up to `count` more steps, and perhaps none."""
        if self._step < self._full_passes_until:
            count = int(min(count, self._full_passes_until - self._step))
            return self._launch_steps(self._parts, None, count)
        shortlist, others = self._shortlist, self._parts[1:]
        if not self._is_listed:
            shortlist.choose(self._state.descent, self._shortlist_size)
            self._is_listed, self._listed_at = True, self._step
        log = self._launch_steps((shortlist.lines, *others), shortlist.bound, count)
        other_places = self._parts[0].count + np.arange(sum(part.count for part in others))
        log.winners[:] = np.append(shortlist.kept, other_places)[log.winners.astype(int)]
        worth_keeping = len(log) > SHORTEST_RUN
        if len(log) < count and not (worth_keeping and shortlist.rebound(self._state.descent)):
            self._retire_shortlist()
        return log

    def remainder(self, place: int) -> Remainder:
        """What the predictor at `place` has left to fit."""
        parts = self._parts if self._scoring is None else self._scoring.parts[place]
        given = parts, self._problem.sample.share, self._state.descent, np.int64(place)
        return launch(_remainder, *given, cpu_options=self._cpu_options)

    def _launch_steps(self, parts: Parts, bound: Bound | None, count: int) -> Log:
        is_fresh = np.bool_(self._step == self._listed_at)
        fields = None if self._scoring is None else self._scoring.fields
        learners = Learners(parts, fields, self.strides, bound, is_fresh)
        end = launch(
            _steps,
            *(self._problem, learners, self._state, self._mandatory, np.int64(count)),
            cpu_options=PASS_OPTIONS + self._cpu_options,
        )
        self._state, self._mandatory, taken = end.state, end.mandatory, int(end.taken)
        self._step += taken
        return Log.read(end.log, taken, parts)

    def _retire_shortlist(self) -> None:
        """Have the next call make a new list: a longer one or none, if this one did not pay."""
        lines, lasted = self._parts[0].count, self._step - self._listed_at
        self._is_listed = False
        if 2 * lasted * self._shortlist_size >= lines and lasted > 2:
            return
        if 2 * SHORTLIST_GROWTH * self._shortlist_size <= lines:
            self._shortlist_size *= SHORTLIST_GROWTH
        elif lasted <= 2:  # only noise is left, or the columns are nearly alike: try again later
            self._full_passes_until = self._step + max(16, self._step // 4)


class Learners(NamedTuple):
    """The learners that one launch scores.

    Attributes:
        fields: What each predictor changes in `parts`, if they have weights of their own.
        strides: The longer steps of penalised learners, once there are any.
        bound: If the lines are a shortlist, the bound on those that it leaves out.
        is_fresh: Whether that list was made at this step, and so is known to hold the winner.
    """

    parts: Parts
    fields: WeightedFields | None
    strides: PartStrides | None
    bound: Bound | None
    is_fresh: np.bool_


def _remainder(parts: Parts, share: jax.Array, descent: jax.Array, place: jax.Array) -> Remainder:
    own = jnp.atleast_2d(descent)[place]
    return Remainder([part.correlate(share * own) for part in parts], jnp.sum(share * own**2))


def _gains_by_shortlist(parts: Parts, f: np.ndarray) -> bool:
    lines = lines_of(parts)
    is_large = lines.values.size >= SMALLEST_TO_SKIP and lines.count >= 2 * SHORTLIST
    has_one_gradient = f.ndim == 1  # which the bound follows
    return is_large and has_one_gradient and not _pass_is_quick(parts)


def _pass_is_quick(parts: Parts) -> bool:
    """Whether a pass over these is so quick that a wait for the host would add much to it."""
    return not hardware.on_cpu() and total_bytes(parts) <= QUICK_PASS_BYTES


def _steps(
    problem: Problem, learners: Learners, state: State, mandatory: jax.Array, count: jax.Array
) -> Carry:
    """Take `count` steps, or stop where the shortlist's bound fails.

    Quick turns run in groups, and each tries one length. A step that is halved then takes several.
    """

    def turn(carry: Carry) -> Carry:
        return _turn(problem, learners, carry)

    def unfinished(carry: Carry) -> jax.Array:
        return carry.is_certain & (carry.taken < count)

    log = empty_buffer(learners.parts, state.nuisance.size + mandatory.size)
    start = Carry(state, mandatory, log, taken=jnp.zeros_like(count), is_certain=jnp.array(True))
    if _pass_is_quick(learners.parts) and problem.mandatory is None:
        searching = start._replace(state=state._replace(search=Search.unbegun(state.f.shape[:-1])))
        if not has_open_loop(turn, searching):  # as a turn that estimates a shape has
            end = hardware.while_loop(unfinished, turn, searching)
            return end._replace(state=end.state._replace(search=None))
    return lax.while_loop(unfinished, turn, start)


def _turn(problem: Problem, learners: Learners, carry: Carry) -> Carry:
    """Take one step and log it; or, if the state has a `search`, try one length of it."""
    family, sample, rule = problem.family, problem.sample, problem.rule
    rate = jnp.asarray(problem.rate)
    state, mandatory, is_certain = carry.state, carry.mandatory, jnp.array(True)
    if isinstance(family, Joint):
        step = joint_step(
            family,
            sample,
            learners.parts,
            state,
            rule,
            rate,
            problem.barred,
            learners.fields,
            learners.strides,
        )
    else:
        fit = best_fit(
            learners.parts, sample, state.descent, strides_of_predictor(learners.strides, 0)
        )
        if learners.bound is not None:
            left_out = learners.bound.highest_left_out(state.descent, sample.share * state.descent)
            is_certain = (fit.score > left_out) | (learners.is_fresh & (carry.taken == 0))
        step = step_along(family, sample, state, fit, rule, jnp.where(is_certain, rate, 0))
    after, has_ended = once_done(state, step.state)
    if problem.mandatory is not None:
        after, moved = refit_mandatory(family, sample, problem.mandatory, after)
        mandatory += moved
    # Huber's threshold defines the loss, so a step is judged under the one that it began with.
    reached = after.risk
    if family.has_nuisance and not family.has_likelihood:
        reached = family.risk(sample, after.f, state.nuisance)
    summary = Summary(step.winner, step.predictor, step.rate, after.risk, fall=state.risk - reached)
    carried = jnp.append(after.nuisance, mandatory)
    log = write_row(carry.log, carry.taken, summary, step.change, carried)
    return Carry(after, mandatory, log, carry.taken + (is_certain & has_ended), is_certain)
