import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

CURVATURES = np.array([0.1, 0.5, 1.0])

_rng = np.random.default_rng(0)
X = _rng.normal(size=(53, 3))
Y = X @ [1.0, -2.0, 0.5] + _rng.normal(size=53)

# For tests about something else than where the winner lies.
any_winner = pytest.mark.filterwarnings("ignore:The best of:jaxgd.ConvergenceWarning")

# With these, any study of the bowl under `optax.sgd` that has three runs, or a multiple of three,
# reuses one compilation for its swept rates and another for its `fixed` ones.
SHARED = {"steps": 30, "runs_at_once": 3}
MINIBATCHES = {"data": (X, Y), "batch_size": 10, "epochs": 2, "runs_at_once": 2}  # likewise


def bowl(x):
    return jnp.sum(CURVATURES * x**2) / 2


def descended(x0, rate, steps):
    """The bowl's value after plain descent, in closed form."""
    return np.sum(CURVATURES * (x0 * (1 - rate * CURVATURES) ** steps) ** 2) / 2


def random_start(key):
    return np.asarray(jax.random.normal(key, (3,)), np.float64)


def squared_error(w, batch):
    return jnp.mean((batch[0] @ w - batch[1]) ** 2)


def rates(*values):
    return {"learning_rate": list(values)}


def on_arrays(make, *numbers):
    """`make(*numbers)`. An array is an input of a program, so a new value costs no compilation."""
    with jax.enable_x64(True):
        return make(*(jnp.array(float(x)) for x in numbers))


def fixed(rate):
    return on_arrays(optax.sgd, rate)


def assert_same_run(ours, alone, rtol=1e-9):
    alone = dataclasses.replace(alone, history=dataclasses.replace(alone.history, seconds=None))
    assert jax.tree.structure(ours) == jax.tree.structure(alone)
    assert type(jax.tree.leaves(ours.params)[0]) is type(jax.tree.leaves(alone.params)[0])
    for found, expected in zip(jax.tree.leaves(ours), jax.tree.leaves(alone), strict=True):
        if hasattr(expected, "dtype"):
            np.testing.assert_allclose(found, expected, rtol=rtol, atol=rtol * 1e-2)


def assert_same_study(ours, theirs):
    """Everything but the time that it took."""
    assert (ours.ties, ours.notes(), list(ours.leaders)) == (
        theirs.ties,
        theirs.notes(),
        list(theirs.leaders),
    )
    for test in (False, True):
        found, expected = ours.table(test=test), theirs.table(test=test)
        assert list(found) == list(expected)
        for column in (x for x in found if "seconds" not in x):
            np.testing.assert_array_equal(found[column], expected[column])
