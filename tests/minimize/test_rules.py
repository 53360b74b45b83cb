"""A caller's rule: every kind of optax rule, and the ways in which such runs go wrong."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from optax import contrib

import jaxgd
from jaxgd import ConvergenceWarning, Status, minimize

pytestmark = pytest.mark.usefixtures("unoptimised")


def q(p, factor=1.0, offset=0.0):
    return factor * jnp.sum((p - 3) ** 2) + offset


def by_sgd(rate, x0=0.0, factor=1.0, offset=0.0, **options):
    """One program for every rate and start."""
    return minimize(q, x0, optax.sgd(jnp.float32(rate)), args=(factor, offset), **options)


def backtracking(**options):
    return optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(20, **options))


RULES = {
    "adam": lambda: optax.adam(0.1),
    "lbfgs": optax.lbfgs,
    "lbfgs, halved": lambda: optax.chain(optax.lbfgs(), optax.scale(0.5)),
    "backtracking": backtracking,
    "backtracking, stored": lambda: backtracking(store_grad=True),
    "polyak": optax.polyak_sgd,
    "plateau": lambda: optax.chain(optax.sgd(0.1), contrib.reduce_on_plateau()),
    "multisteps": lambda: optax.MultiSteps(optax.sgd(0.1), 4),
    "wrapped": lambda: optax.apply_if_finite(optax.inject_hyperparams(optax.sgd)(0.1), 3),
    "clipped warm-up": lambda: optax.chain(
        optax.clip(1.0), optax.sgd(optax.linear_schedule(0, 0.1, 10, transition_begin=20))
    ),
    "sophia": lambda: contrib.sophia(0.1, weight_decay=0),
    "schedule-free": lambda: contrib.schedule_free_adamw(0.5),
    "conjugate gradient": jaxgd.rules.conjugate_gradient,
}


@pytest.mark.parametrize("name", RULES)
def test_a_rule_reaches_the_minimum_and_reports_that_point(name):
    def fun(p):
        return q(p), {"mean": p.mean()}

    result = minimize(fun, np.zeros(2), RULES[name](), tol=1e-7, has_aux=True, record_params=True)
    assert result.converged
    assert_allclose(result.params, 3, atol=1e-7)
    path = result.history.params
    assert_allclose(result.history.value, ((path - 3) ** 2).sum(1), rtol=1e-6, atol=1e-25)
    assert_allclose(result.history.metrics["mean"], path.mean(1))
    assert result.aux["mean"] == result.params.mean()


@pytest.mark.parametrize("rule", [optax.lbfgs(), jaxgd.rules.conjugate_gradient(), None])
def test_each_gradient_is_counted_and_none_is_computed_twice(rule):
    seen = []

    @jax.custom_vjp
    def watched(p):
        return p

    watched.defvjp(
        lambda p: (p, p),
        lambda p, g: (jax.debug.callback(lambda p: seen.append(tuple(p.tolist())), p), (g,))[1],
    )

    def fun(p):
        x, y = watched(p)
        return 100 * (y - x**2) ** 2 + (1 - x) ** 2

    result = minimize(fun, [-1.2, 1.0], rule, tol=1e-3)
    assert result.evaluations == len(seen) == len(set(seen)) > result.steps + 1
    assert result.history.evaluations[-1] == len(seen)


def test_a_line_search_trains_an_equinox_model_and_spares_its_other_leaves():
    model = eqx.nn.Sequential([eqx.nn.Linear(1, 1, key=jax.random.key(0)), eqx.nn.Dropout(0.25)])
    x = jnp.linspace(-1, 1, 9)[:, None]

    def loss(model):
        return jnp.mean((jax.vmap(model.layers[0])(x) - 2 * x - 1) ** 2)

    fitted = minimize(loss, model, optax.lbfgs(), tol=1e-5).params
    assert_allclose([fitted.layers[0].weight[0, 0], fitted.layers[0].bias[0]], [2, 1], atol=1e-4)
    assert fitted.layers[1].p == 0.25


def test_private_descent_is_refused_with_a_pointer():
    with pytest.raises(ValueError, match=r"dpsgd.*jax-privacy"):
        minimize(q, 0.0, contrib.dpsgd(0.1, 1.0, 1.0, 0))


@pytest.mark.parametrize("factor", [1e-12, 1e-6, 1.0, 1e6])
@pytest.mark.parametrize("offset", [0.0, 1e9, 1e30])
def test_the_units_of_the_objective_do_not_matter(factor, offset):
    result = by_sgd(0.1 / factor, factor=factor, offset=offset * factor)
    assert result.converged
    assert abs(result.params - 3) < 1e-8


@pytest.mark.parametrize(("rate", "status"), [(1e-8, Status.MAX_STEPS), (0, Status.STALLED)])
def test_small_steps_prove_nothing(rate, status):
    with pytest.warns(ConvergenceWarning):
        assert by_sgd(rate).status == status


def test_a_rate_that_decays_too_soon_stalls():
    with pytest.warns(ConvergenceWarning, match="stopped changing"):
        result = minimize(q, 0.0, optax.sgd(optax.linear_schedule(0.02, 0, 8)))
    assert result.status == Status.STALLED


def test_a_start_at_or_near_the_minimum_takes_no_step():
    assert by_sgd(0.1, 3 + 1e-12).steps == 0
    result = minimize(q, 3.0, contrib.prodigy())
    assert (result.converged, result.steps, result.params) == (True, 0, 3)


def test_a_saddle_is_no_minimum_but_zero_can_be_one():
    def run(x0, sign):
        return minimize(lambda p, s: p[0] ** 2 + s * p[1] ** 2, x0, optax.sgd(0.1), args=(sign,))

    for x0 in ([0.0, 0.0], [1.0, 0.0]):
        with pytest.warns(ConvergenceWarning, match="saddle"):
            assert run(x0, -1.0).status == Status.STALLED
    for sign in (0.0, 2.0):
        result = run([1.0, -2.0], sign)
        assert result.converged and result.value < 1e-16 and result.steps < 200


@pytest.mark.parametrize("max_steps", [2, 10, 10_000])
def test_divergence_is_reported_with_a_finite_point(max_steps):
    x = np.array([100.0, 200, 300])
    with pytest.warns(ConvergenceWarning, match=r"step \d+"):
        result = minimize(
            lambda b: jnp.mean((b * x - 2 * x) ** 2),
            0.0,
            optax.sgd(0.1),
            max_steps=max_steps,
            tol=0,
        )
    assert (result.status, result.params) == (Status.DIVERGED, 0)
    assert result.value == result.history.value[0]


def test_jitter_around_a_good_start_is_not_divergence():
    for steps in (1, 2, 5, 50):
        result = minimize(q, np.full(2, 3 + 1e-9), optax.adam(0.1), tol=0, max_steps=steps)
        assert result.status == Status.MAX_STEPS


@pytest.mark.parametrize("tol", [None, 0])
def test_half_precision_that_cannot_move_says_so(tol):
    def fun(p):
        return abs(p - 300) ** 2 / 880

    with pytest.warns(ConvergenceWarning, match="wider dtype"):
        result = minimize(fun, jnp.bfloat16(256), optax.sgd(1.0), tol=tol, max_steps=500)
    assert result.status == Status.STALLED


@pytest.mark.parametrize("rule", [optax.sgd(0.1), optax.lbfgs(), jaxgd.rules.conjugate_gradient()])
def test_complex_parameters(rule):
    def fun(z):
        return jnp.sum(np.array([1.0, 3.0]) * abs(z - (1 + 2j)) ** 2)

    result = minimize(fun, np.zeros(2, complex), rule, tol=1e-9)
    assert_allclose(result.params, 1 + 2j, atol=1e-8)
    assert result.evaluations < 120


def test_a_rule_keeps_to_bounds_or_is_refused():
    result = minimize(q, [0.0, 9.0], optax.adam(0.1), bounds=(None, [1, 5]), record_params=True)
    assert result.converged and result.params[0] == 1
    assert_allclose(result.params[1], 3, rtol=1e-7)
    assert np.all(result.history.params <= [1, 5])
    for rule in (optax.lbfgs(), contrib.schedule_free_sgd(0.1)):
        with pytest.raises(ValueError, match="bounds cannot be used with this rule"):
            minimize(q, 0.0, rule, bounds=(None, 1))


def test_only_a_smooth_penalty_goes_with_a_rule():
    with pytest.raises(ValueError, match="not smooth"):
        minimize(q, 0.0, optax.adam(0.1), penalty=jaxgd.penalties.l1(1.0))
    result = minimize(q, 0.0, optax.sgd(0.1), penalty=jaxgd.penalties.l2(4.0), tol=1e-9)
    assert_allclose([result.params, result.value], [1, 6])
