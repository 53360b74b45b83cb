"""JAX's debugging switches work on a run as they do on plain JAX code."""

import contextlib
import traceback

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxgd
from jaxgd import boosting, glm

X = np.linspace(-1, 1, 10)
DATA = (X, 2 * X)


@contextlib.contextmanager
def checked():
    with jax.debug_nans(True), jax.debug_infs(True):
        yield


def slope_error(p, batch):
    return jnp.mean((p * batch[0] - batch[1]) ** 2)


def barrier(p):
    return 100 * p - jnp.log(p)  # from 0.5, the first trial points are negative


def raised_in(function, kind):
    @contextlib.contextmanager
    def watch():
        with pytest.raises(FloatingPointError, match=rf"invalid value \({kind}\)") as raised:
            yield
        story = "".join(traceback.format_exception(raised.value))
        assert f"in {function.__name__}" in story or f".{function.__name__})" in story

    return watch()


@pytest.mark.parametrize(
    "rule, options",
    [
        (None, {}),
        (None, {"bounds": (0, None)}),
        (optax.sgd(0.25), {}),
        (optax.lbfgs(), {"tol": 1e-8}),
    ],
)
def test_without_jit_the_objective_sees_every_point(rule, options):
    seen = []

    def fun(p):
        if p > 2.5:  # Python's own control flow
            seen.append(p)
        return (p - 3) ** 2

    with jax.disable_jit():
        result = jaxgd.minimize(fun, 1.0, rule, **options)
    assert result.converged and result.params == pytest.approx(3)
    assert seen


def test_without_jit_train_takes_the_same_steps():
    batches = []

    def loss(p, batch):
        if not isinstance(batch[0], jax.core.Tracer):
            batches.append(batch[0].tolist())
        return slope_error(p, batch)

    options = {"batch_size": 4, "epochs": 2, "sampling": "sequential"}
    expected = 0.0
    for rows in [slice(0, 4), slice(4, 8), slice(8, 10)] * 2:
        expected -= 0.1 * 2 * np.mean((expected - 2) * X[rows] ** 2)
    with jax.disable_jit():
        result = jaxgd.train(
            loss, 0.0, DATA, optax.sgd(0.1), validation=DATA, validation_loss=slope_error, **options
        )
    assert result.params == pytest.approx(expected, rel=1e-12)
    assert batches == [X[:4].tolist(), X[4:8].tolist(), X[8:].tolist()] * 2


def test_without_jit_a_loss_may_read_its_batch():
    def loss(p, batch):
        return (p - float(batch[0][0])) ** 2

    with jax.disable_jit():
        result = jaxgd.train(loss, 0.0, DATA, optax.sgd(0.5), batch_size=5, sampling="sequential")
    assert result.params == X[5]


@pytest.mark.parametrize("switch", [jax.disable_jit, checked])
def test_transformed_calls_studies_and_models_give_their_usual_answers(switch):
    def solve(target):
        return jaxgd.minimize(lambda p: (p - target) ** 2, 0.0, optax.sgd(0.5), max_steps=3).params

    with switch():
        assert jax.grad(solve)(3.0) == pytest.approx(1)
        rates = {"learning_rate": [0.1, 0.5, 1e200]}
        study = jaxgd.sweep(lambda p: (p - 3) ** 2, 0.0, optax.sgd, rates, steps=3)
        assert study.best.value == 0
        assert glm.fit(X[:, None], 2 * X).slopes == pytest.approx([2])
        assert boosting.fit(X[:, None], 2 * X, steps=2).slopes == pytest.approx([2 * (1 - 0.9**2)])


@pytest.mark.parametrize(
    "rule, options",
    [(None, {}), (None, {"bounds": (None, 5)}), (optax.lbfgs(), {"tol": 1e-6})],
)
def test_a_healthy_minimize_passes_the_checks(rule, options):
    with checked():
        result = jaxgd.minimize(barrier, 0.5, rule, **options)
    assert result.converged and result.params == pytest.approx(0.01)


def test_a_healthy_train_passes_the_checks_and_takes_the_same_steps(compilations):
    def run():
        options = {"batch_size": 4, "epochs": 3, "validation": DATA, "patience": 2}
        return jaxgd.train(slope_error, 0.0, DATA, optax.adam(0.1), **options).params

    with checked():
        first = run()
        with compilations() as seen:
            assert run() == first
    assert not seen
    assert first == pytest.approx(run(), rel=1e-12)


def root(p):
    return jnp.sqrt(p)


def length(p):
    return jnp.sqrt(jnp.sum(p**2))


def reciprocal(p):
    return 1 / p


@pytest.mark.parametrize(
    "fun, x0, kind", [(root, -1.0, "nan"), (length, np.zeros(2), "nan"), (reciprocal, 0.0, "inf")]
)
def test_a_bad_start_is_traced_to_its_line(fun, x0, kind):
    switch = jax.debug_nans if kind == "nan" else jax.debug_infs
    with switch(True), raised_in(fun, kind):
        jaxgd.minimize(fun, x0, optax.sgd(0.1))


def test_the_replay_gets_every_digit():
    def just_below_one(p):
        return jnp.sum(jnp.sqrt(p["real"] - 1)) + jnp.sum(p["complex"].imag)

    x0 = {"real": np.full(10**5, 1 - 1e-12), "complex": np.array([1j])}  # XLA's own thread runs it
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="nan.* in sqrt"):
        jaxgd.minimize(just_below_one, x0, optax.sgd(0.1))


def test_only_what_was_asked_for_is_traced():
    with jax.debug_nans(True), pytest.raises(ValueError, match="not finite: fun returned inf"):
        jaxgd.minimize(lambda p: p + jnp.inf, 0.0, optax.sgd(0.1))


def test_a_run_that_leaves_the_domain_is_traced_to_its_line():
    with jax.debug_nans(True), raised_in(root, "nan"):
        jaxgd.minimize(root, 1.0, optax.sgd(0.3))


def test_a_run_that_overflows_is_traced_to_its_line():
    def square(p):
        return p**2

    with jax.debug_infs(True), raised_in(square, "inf"):
        jaxgd.minimize(square, 1.0, optax.sgd(1e3))


def log_error(p, batch):
    return jnp.mean((jnp.log(batch) - p) ** 2)


def distance(p, batch):
    return jnp.sqrt(jnp.sum((p * batch) ** 2))


@pytest.mark.parametrize("loss, bad", [(log_error, -1.0), (distance, 0.0)])
@pytest.mark.parametrize("as_stream", [False, True])
def test_one_bad_row_of_a_train_is_traced_to_its_line(loss, bad, as_stream):
    data = np.where(np.arange(100) == 61, bad, 2.0)
    options = {} if as_stream else {"batch_size": 1}
    with jax.debug_nans(True), raised_in(loss, "nan"):
        jaxgd.train(
            loss, 1.0, iter(data[:, None]) if as_stream else data, optax.adam(1e-3), **options
        )


def test_a_validation_loss_is_traced_to_its_line():
    with jax.debug_nans(True), raised_in(log_error, "nan"):
        jaxgd.train(log_error, 1.0, np.ones(4), optax.sgd(0.1), validation=-np.ones(4))


def test_a_checkpoint_resumes_under_the_checks(tmp_path):
    def run(epochs, **options):
        return jaxgd.train(slope_error, 0.0, DATA, optax.adam(0.1), epochs=epochs, **options).params

    run(2, checkpoint=tmp_path)
    with checked():
        resumed = run(4, checkpoint=tmp_path)
    with jax.disable_jit():
        last = run(6, checkpoint=tmp_path)
    assert (resumed, last) == pytest.approx((run(4), run(6)), rel=1e-12)


def test_whole_results_leave_jit_under_the_checks():
    def both(p):
        trained = jaxgd.train(slope_error, p, DATA, optax.sgd(0.5), batch_size=4, epochs=40)
        return jaxgd.minimize(slope_error, p, args=(DATA,), bounds=(None, 5)), trained

    with checked():
        assert [x.params for x in jax.jit(both)(0.0)] == pytest.approx([2, 2], rel=1e-5)
