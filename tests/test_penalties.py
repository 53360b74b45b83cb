import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxgd import penalties

PARAMS = {"b": jnp.array([-3.0, 0.5]), "w": jnp.array([[3.0, -4.0], [0.3, 0.4]]), "name": "kept"}
ROWS = {"b": None, "w": np.array([[7], [9]]), "name": None}


@pytest.mark.parametrize(
    ("penalty", "value"),
    [
        (penalties.l1(2), 22.4),
        (penalties.l2(2), 34.5),
        (penalties.elastic_net(1, 2, where=lambda x: x.ndim > 1), 7.7 + 25.25),
        (penalties.l1({"b": [1, 2], "w": 0, "name": None}), 4),
        (penalties.l1(1, where={"b": [True, False], "w": False, "name": False}), 3),
        (penalties.group_l1(2, ROWS), 11),
        (penalties.group_l1([1, 10], ROWS), 10),
        (penalties.group_l1(1, 0), 34.5**0.5),
    ],
)
def test_the_value_is_as_stated_and_the_prox_minimises_it(penalty, value):
    assert_allclose(penalty.value(PARAMS), value, rtol=1e-6)

    def cost(z):
        return 0.4 * penalty.value(z) + sum(jnp.sum((z[k] - PARAMS[k]) ** 2) for k in "bw") / 2

    best, random = penalty.prox(PARAMS, 0.4), np.random.default_rng(0)
    assert best["name"] == "kept"
    for _ in range(20):
        nearby = best | {k: best[k] + 0.02 * random.normal(size=best[k].shape) for k in "bw"}
        assert cost(best) < cost(nearby)


def test_uneven_groups_are_right_and_no_derivative_adds_in_a_free_order():
    random = np.random.default_rng(0)
    labels = random.permutation(np.repeat([5, -2, 9, 7, 8], [1, 2, 3, 9, 20]))
    x, steps = random.normal(size=35).astype("f"), random.uniform(1, 2, 35).astype("f")
    weights, chosen = np.float32([0.1, 9, 1, 2, 0.5]), np.arange(35) % 6 > 0
    groups = [chosen & (labels == label) for label in np.unique(labels)]

    def parts(x, weights, chosen):
        penalty = penalties.group_l1(weights, labels, where=chosen)
        return penalty.value(x), penalty.prox(x, 1.0), penalty.even_out(steps)

    value, shrunk, even = jax.jit(parts)(x, weights, chosen)
    norms = np.array([np.linalg.norm(x[group]) for group in groups])
    assert_allclose(value, weights @ norms, rtol=1e-6)
    assert_allclose([shrunk[~chosen], even[~chosen]], [x[~chosen], steps[~chosen]])
    for group, weight, norm in zip(groups, weights, norms, strict=True):
        assert_allclose(shrunk[group], x[group] * max(1 - weight / (norm or 1), 0), rtol=1e-5)
        assert np.all(even[group] == steps[group].min(initial=9))

    def total(x, weights):
        return sum(map(jnp.sum, parts(x, weights, chosen)[:2]))

    # A GPU's scatter is atomic, which changes a sum only where an index may repeat.
    program = jax.jit(jax.jacrev(jax.grad(total, (0, 1)), (0, 1))).lower(x, weights).as_text()
    scatters = [line for line in program.splitlines() if "stablehlo.scatter" in line]
    assert scatters and all("unique_indices = true" in line for line in scatters)


def test_a_complex_entry_shrinks_along_its_own_direction():
    assert_allclose(
        penalties.l1(1).prox(jnp.array([3 + 4j, 0.5j]), 1.0), [2.4 + 3.2j, 0], rtol=1e-6
    )


@pytest.mark.parametrize(
    ("use", "error", "words"),
    [
        (lambda: penalties.l1(-1), ValueError, "not negative"),
        (lambda: penalties.l2(np.nan), ValueError, "finite"),
        (lambda: penalties.l1("0.1"), TypeError, "must be a number"),
        (lambda: penalties.l1(None), TypeError, "must be a number"),
        (lambda: penalties.custom(1, abs), TypeError, "value must be a function"),
        (lambda: penalties.l1(np.ones(3)).value(PARAMS), ValueError, r"shape \(2,\), got \(3,\)"),
        (lambda: penalties.l1(1, where={"w": True}).value(PARAMS), ValueError, "structure of x0"),
        (lambda: penalties.l1(1, where=[0, 1]).value(jnp.ones(2)), TypeError, "booleans"),
        (lambda: penalties.group_l1(1, [0.5, 1]).value(jnp.ones(2)), TypeError, "integer label"),
        (lambda: penalties.group_l1(1, [[0], [1]]).value(jnp.ones(2)), ValueError, "groups must"),
        (lambda: penalties.group_l1([1, 2, 3], ROWS).value(PARAMS), ValueError, "the 2 groups"),
    ],
)
def test_bad_input_is_named(use, error, words):
    with pytest.raises(error, match=words):
        use()
