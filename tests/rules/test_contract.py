"""What every rule owes to optax's protocol."""

import doctest

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxgd
from jaxgd import rules
from tests.rules.own_loop import descend, jit

UNTUNED = [rules.adaptive_descent, rules.barzilai_borwein, rules.conjugate_gradient]
ALL = [make() for make in UNTUNED] + [rules.restarted_nesterov(0.1)]
DECAY = optax.cosine_decay_schedule(0.2, 300)
PRECONDITIONED = {
    "kl_shampoo": rules.kl_shampoo(300, weight_decay=0),
    "scale_by": optax.chain(rules.scale_by_kl_shampoo(), optax.scale_by_learning_rate(DECAY)),
    "soap": rules.soap(DECAY, b1=0.8, weight_decay=0),
}
every_rule = pytest.mark.parametrize(
    "rule",
    [*ALL, *PRECONDITIONED.values()],
    ids=["adaptive", "bb", "cg", "nesterov", *PRECONDITIONED],
)


@every_rule
def test_a_chain_over_a_tree_of_real_and_complex_leaves(rule):
    def fun(p):
        return jnp.sum(jnp.array([1, 3]) * (p["w"] - 3) ** 2) + jnp.abs(p["z"] - (1 + 2j)) ** 2

    assert isinstance(rule, optax.GradientTransformation)
    start = {"w": np.zeros(2, np.float32), "z": np.zeros((), np.complex64), "frozen": None}
    points, _ = descend(fun, start, optax.chain(optax.clip_by_global_norm(10.0), rule), 300)
    assert points["w"].dtype == np.float32
    np.testing.assert_allclose(points["w"][-1], 3, atol=1e-4)
    np.testing.assert_allclose(points["z"][-1], 1 + 2j, atol=1e-4)


@pytest.mark.parametrize("make", UNTUNED)
def test_seeded_convex_problems_in_any_units_and_long_after_convergence(make):
    rng = np.random.default_rng(0)
    count = 24
    units = 10.0 ** rng.uniform(-8, 8, count)
    centres = rng.normal(size=(count, 3)) * 10.0 ** rng.uniform(-2, 3, (count, 1))
    centres[0] = 0  # a start at the minimum
    rule = make()

    def solve(unit, centre):
        def fun(x):  # nearly linear far from its minimum, which defeats a bare secant rule
            return unit * jnp.sum(jnp.array([1, 2, 5]) * jnp.sqrt(1 + (x - centre) ** 2))

        def step(_, carry):
            x, state = carry
            value, grad = jax.value_and_grad(fun)(x)
            updates, state = rule.update(grad, state, x, value=value, grad=grad, value_fn=fun)
            return x + updates, state

        return jax.lax.fori_loop(0, 3000, step, (jnp.zeros(3), rule.init(jnp.zeros(3))))

    with jax.enable_x64(True):
        found, states = jax.tree.map(np.asarray, jax.jit(jax.vmap(solve))(units, centres))
    np.testing.assert_allclose(found, centres, atol=1e-6)
    assert np.isfinite(states.rate).all()


@pytest.mark.parametrize("rule", [ALL[0], ALL[1], ALL[3]], ids=["adaptive", "bb", "nesterov"])
def test_gradients_alone_are_enough_and_half_precision_keeps_its_dtype(rule):
    @jit
    def step(x, state):
        updates, state = rule.update(2 * (x - 3), state, x)
        return x + updates, state

    x = jnp.ones(2, jnp.bfloat16)
    state = rule.init(x)
    for _ in range(60):
        x, state = step(x, state)
    assert x.dtype == jnp.bfloat16
    np.testing.assert_allclose(np.asarray(x, float), 3, atol=0.05)


@pytest.mark.parametrize("rule", ALL[:2], ids=["adaptive", "bb"])
def test_a_long_rest_against_a_bound_overflows_nothing(rule):
    def step(_, carry):
        x, state = carry
        updates, state = rule.update(x - np.float32([3, 0]), state, x)
        return jnp.clip(x + updates, -1, 1), state

    x0 = np.zeros(2, np.float32)
    x, _ = jit(lambda x: jax.lax.fori_loop(0, 1000, step, (x, rule.init(x))))(x0)
    np.testing.assert_array_equal(x, [1, 0])


@pytest.mark.parametrize("make", UNTUNED)
def test_a_missing_argument_is_named(make):
    rule, x = make(), jnp.ones(2)
    with pytest.raises(ValueError, match=f"{make.__name__} needs params"):
        rule.update(x, rule.init(x))


@pytest.mark.parametrize("name", rules.__all__)
def test_the_docstrings_example_runs_through_minimize(name):
    (example,) = doctest.DocTestFinder().find(getattr(rules, name), globs={"jaxgd": jaxgd})
    outcome = doctest.DocTestRunner().run(example)
    assert outcome.attempted and not outcome.failed


def test_an_unknown_variant_is_refused():
    with pytest.raises(ValueError, match="variant must be one of 'short', 'long'"):
        rules.barzilai_borwein("bb3")


def test_conjugate_gradient_lends_its_last_evaluation_and_takes_another_line_search():
    def fun(x):
        return jnp.sum(jnp.array([1, 4]) * (x - 3) ** 2)

    search = optax.scale_by_backtracking_linesearch(20, store_grad=True)
    points, states = descend(fun, np.zeros(2, np.float32), rules.conjugate_gradient(search), 60)
    np.testing.assert_allclose(points[-1], 3, atol=1e-3)
    first = jax.tree.map(lambda x: x[0], states)
    value, _ = optax.value_and_grad_from_state(lambda x: 0 * x.sum())(points[1], state=first)
    assert float(value) == pytest.approx(float(fun(points[1])), rel=1e-5)
