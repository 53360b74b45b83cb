"""KL-Shampoo and SOAP, against their formulas in NumPy, and on the leaves of real models."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxgd
from jaxgd import rules
from tests.rules.own_loop import jit

STEPS = 45
both_rules = pytest.mark.parametrize(
    "rule", [rules.kl_shampoo(STEPS), rules.soap(0.03)], ids=["kl_shampoo", "soap"]
)


def follow(rule, params, gradients):
    """The updates for a given sequence of gradients, and the last state."""

    def step(carry, grads):
        params, state = carry
        updates, state = rule.update(grads, state, params)
        return (optax.apply_updates(params, updates), state), updates

    def run(params, gradients):
        return jax.lax.scan(step, (params, rule.init(params)), gradients)

    with jax.enable_x64(any(x.dtype in ("f8", "c16") for x in jax.tree.leaves(params))):
        (_, state), updates = jit(run)(params, gradients)
        return jax.tree.map(np.asarray, (updates, state))


def correlated(shape, dtype=np.float64, seed=0):
    """A gradient for each step, with unequal spreads along axes that are not the matrix's own."""
    rng = np.random.default_rng(seed)

    def normal(*shape):
        x = rng.normal(size=shape)
        return x + 1j * rng.normal(size=shape) if np.dtype(dtype).kind == "c" else x

    rows, columns = shape
    mixed = normal(rows, rows) @ (normal(STEPS, *shape) + 0.5) @ normal(columns, columns)
    return mixed.astype(dtype)


def adjoint(x):
    return x.conj().T


def kl_shampoo_by_hand(
    gradients, square_left=True, b1=0.9, b2=0.9, damping=1e-3, exponent=0.5, every=20
):
    """The docstring's formulas, with the averages kept in the parameters' own coordinates."""
    m, n = gradients[0].shape
    L, R, M, s, QL, QR, refresh_after = 0, 0, 0, 0, np.eye(m), np.eye(n), 1
    b2_left = b2 if square_left else 0.99

    def spectrum(A, Q, t):
        values = np.diag(adjoint(Q) @ A @ Q).real if np.any(A) else None
        return (np.zeros(len(Q)) if values is None else values / values.mean()) + damping + t**-2

    for t, g in enumerate(gradients, 1):
        inverse_left = QL / spectrum(L, QL, t) @ adjoint(QL)
        inverse_right = QR / spectrum(R, QR, t) @ adjoint(QR)
        L = b2_left * L + (1 - b2_left) * g @ inverse_right @ adjoint(g) / n
        R = b2 * R + (1 - b2) * adjoint(g) @ inverse_left @ g / m
        M = b1 * M + (1 - b1) * g
        K = np.outer(spectrum(L, QL, t), spectrum(R, QR, t)) ** (2 * exponent)
        s = b2 * s + (1 - b2) * np.mean(abs(adjoint(QL) @ g @ QR) ** 2 / K)
        ahead = adjoint(QL) @ (b1 * M / (1 - b1**t) + (1 - b1) * g) @ QR
        yield QL @ (ahead / np.sqrt(s / (1 - b2**t) * K)) @ adjoint(QR)
        if t == refresh_after:
            QL = np.linalg.eigh(L)[1] if square_left else QL
            QR = np.linalg.eigh(R)[1]
            refresh_after += min(t, every)


def soap_by_hand(p, gradients, rate, b1=0.95, b2=0.95, eps=1e-8, decay=0.01, every=10):
    L, R, M, V, QL, QR = 0, 0, 0, 0, None, None
    for t, g in enumerate(gradients):
        direction = 0
        if t:
            M = b1 * M + (1 - b1) * g
            V = b2 * V + (1 - b2) * abs(adjoint(QL) @ g @ QR) ** 2
            adam = adjoint(QL) @ M @ QR / (1 - b1**t) / (np.sqrt(V / (1 - b2**t)) + eps)
            direction = QL @ adam @ adjoint(QR)
        update = -rate * (direction + decay * p)
        p = p + update
        yield update
        L = b2 * L + (1 - b2) * g @ adjoint(g)
        R = b2 * R + (1 - b2) * adjoint(g) @ g
        if t % every == 0:
            QL, QR = np.linalg.eigh(L)[1], np.linalg.eigh(R)[1]


# One row more than columns leaves the first factor's null space a line, so its basis is unique.
MATRICES = {"real": correlated((5, 4)), "complex": correlated((3, 4), np.complex128)}


def first_of_each(gradients):
    return jax.tree.map(lambda x: x[0] / 10, gradients)


@pytest.mark.parametrize(
    "settings", [{}, {"b1": 0.5, "b2": 0.97, "damping": 0.1, "refresh_every": 3}], ids=str
)
def test_scale_by_kl_shampoo_follows_its_formulas(settings):
    gradients = MATRICES | {"twin": correlated((5, 4), seed=1), "tall": correlated((9, 3))}
    rule = rules.scale_by_kl_shampoo(**settings, max_factor=8)
    updates, _ = follow(rule, first_of_each(gradients), gradients)
    by_hand = {name.removeprefix("refresh_"): value for name, value in settings.items()}
    for name, sequence in gradients.items():
        expected = list(kl_shampoo_by_hand(sequence, name != "tall", **by_hand))
        np.testing.assert_allclose(updates[name], expected, atol=1e-8, err_msg=name)


def test_kl_shampoo_follows_its_formulas_and_stops_at_the_end():
    steps, rate, decay = 40, 0.7, 0.5
    params = {"real": 3 * MATRICES["real"][0], "complex": 0 * MATRICES["complex"][0]}
    updates, _ = follow(rules.kl_shampoo(steps, rate, decay), params, MATRICES)
    directions = {
        name: kl_shampoo_by_hand(sequence, b1=0.5, exponent=0.6)
        for name, sequence in MATRICES.items()
    }
    for t in range(steps):
        schedule = min((t + 1) / (0.1 * steps), (steps - t) / (0.9 * steps), 1)
        overall = np.sqrt(np.mean(abs(np.concatenate(list(params.values()), axis=None)) ** 2))
        for name, p in params.items():
            scale = np.sqrt(0.2 * max(np.sqrt(np.mean(abs(p) ** 2)), overall + 0.01))
            step = (
                3 / max(steps, 100) ** 0.5 * scale * next(directions[name]) + 2 * decay / steps * p
            )
            np.testing.assert_allclose(updates[name][t], -rate * schedule * step, atol=1e-8)
            params[name] = p - rate * schedule * step
    assert not updates["real"][steps:].any()


def test_soap_follows_its_formulas_and_gives_a_vector_adamw():
    gradients = MATRICES | {"vector": correlated((6, 1))[..., 0]}
    params = first_of_each(gradients)
    updates, _ = follow(rules.soap(0.1), params, gradients)
    for name, sequence in MATRICES.items():
        expected = list(soap_by_hand(params[name], sequence, 0.1))
        np.testing.assert_allclose(updates[name], expected, atol=1e-8)
    second = params["vector"] + updates["vector"][0]
    adamw, _ = follow(
        optax.adamw(0.1, 0.95, 0.95, weight_decay=0.01), second, gradients["vector"][1:]
    )
    np.testing.assert_allclose(updates["vector"][1:], adamw, atol=1e-6)


def test_each_kind_of_leaf_is_read_as_its_matrices():
    one, other = correlated((12, 12)), correlated((12, 12), seed=1)
    gradients = {
        "matrix": one,
        "other": other,
        "flax kernel": one.reshape(-1, 2, 2, 3, 12),
        "torch kernel": one.reshape(-1, 12, 3, 2, 2),
        "heads": one.reshape(-1, 12, 3, 4),
        "padded": one.reshape(-1, 1, 12, 1, 12),
        "layers": np.stack([one, other], axis=1),
    }
    updates, _ = follow(rules.scale_by_kl_shampoo(), first_of_each(gradients), gradients)
    for name in ("flax kernel", "torch kernel", "heads", "padded"):
        np.testing.assert_allclose(updates[name].reshape(one.shape), updates["matrix"], atol=1e-9)
    apart = np.stack([updates["matrix"], updates["other"]], axis=1)
    np.testing.assert_allclose(updates["layers"], apart, atol=1e-9)


@both_rules
def test_zero_low_rank_and_extreme_gradients_give_finite_updates_of_their_own_dtype(rule):
    dense = correlated((6, 6), np.float32)
    gradients = {
        "zero": 0 * dense,
        "rank one": np.ones_like(dense),
        "one entry": dense * np.float32(np.arange(36) == 0).reshape(6, 6),
        "late": dense * np.float32(np.arange(STEPS) > 30)[:, None, None],
        "tiny": 1e-25 * dense,
        "huge": 1e12 * dense,
        "bfloat16": dense.astype(jnp.bfloat16),
        "float16": dense.astype(np.float16) * 100,
        "scalar": dense[:, 0, 0],
        "empty": dense[:, :0],
    }
    params = jax.tree.map(lambda x: np.zeros_like(x[0]), gradients)
    updates, state = follow(rule, params, gradients)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(state))
    for name, update in updates.items():
        assert (update.shape, update.dtype) == (gradients[name].shape, gradients[name].dtype)
        assert np.all(abs(np.float32(update)) < 2), name
    assert not updates["zero"].any()


def test_a_rare_row_of_a_table_is_remembered_between_its_uses():
    """A row that was forgotten would leap whenever it is read, however small its gradient."""
    gradients = np.random.default_rng(0).normal(size=(STEPS, 200, 4))
    gradients[4:, 0] = 0
    gradients[-1, 0] = 0.05 * gradients[0, 0]
    updates, _ = follow(rules.scale_by_kl_shampoo(b1=0), gradients[0], gradients)
    assert np.linalg.norm(updates[-1, 0]) < 0.4 * np.linalg.norm(updates[0, 0])


def test_directions_do_not_depend_on_the_units_of_the_loss():
    units = 10.0 ** np.random.default_rng(0).uniform(-8, 8, 6)
    gradients = [unit * MATRICES["real"] for unit in units]
    updates, _ = follow(rules.scale_by_kl_shampoo(), first_of_each(gradients), gradients)
    np.testing.assert_allclose(updates[1:], [updates[0]] * 5, atol=1e-7)


@pytest.mark.parametrize(("rule", "copies"), [(rules.kl_shampoo(10), 1), (rules.soap(0.1), 2)])
def test_a_large_embedding_gets_no_square_factor(rule, copies):
    table = jax.ShapeDtypeStruct((50_000, 256), jnp.bfloat16)
    assert (
        sum(x.size for x in jax.tree.leaves(jax.eval_shape(rule.init, table)))
        < (copies + 0.02) * table.size
    )


X = np.float32(np.random.default_rng(0).normal(size=(512, 8)) @ np.vander(np.linspace(0.3, 1, 8)))
DATA = X, X @ np.float32(np.random.default_rng(1).normal(size=(8, 4)))
ZEROS = np.zeros((8, 4), np.float32)


def squared_error(w, batch):
    return jnp.mean((batch[0] @ w - batch[1]) ** 2)


fit = functools.partial(jaxgd.train, squared_error, ZEROS, DATA, batch_size=64)


def test_untuned_from_zero_it_beats_adam_at_any_rate_in_half_the_steps():
    def adam(rate, steps):
        return optax.adam(optax.cosine_decay_schedule(rate, steps))

    rates = {"rate": np.geomspace(0.01, 10, 7)}
    study = jaxgd.sweep(squared_error, ZEROS, adam, rates, data=DATA, batch_size=64, steps=400)
    assert squared_error(fit(rules.kl_shampoo, steps=200).params, DATA) < study.best.value


@both_rules
def test_a_stopped_run_resumes_to_the_same_bits_and_compiles_once(rule, tmp_path, compilations):
    options = {"steps": STEPS, "record_every": 1}
    stopped = fit(rule, checkpoint=tmp_path, callback=lambda x: x.steps >= 13, **options)
    assert stopped.steps == 13
    resumed, unbroken = fit(rule, checkpoint=tmp_path, **options), fit(rule, **options)
    np.testing.assert_array_equal(resumed.params, unbroken.params)
    with compilations() as seen:
        fit(rule, **options)
    assert not seen


@both_rules
def test_a_later_run_traces_the_loss_no_more_often_than_under_adam(rule):
    def traces_in_a_later_run(rule):
        for _ in range(2):
            traces = []

            def loss(w, batch, traces=traces):
                traces.append(None)
                return squared_error(w, batch)

            jaxgd.train(loss, ZEROS, DATA, rule, batch_size=64, steps=STEPS, record_every=1)
        return len(traces)

    assert traces_in_a_later_run(rule) == traces_in_a_later_run(optax.adam(0.01))


def test_lanes_of_a_vmap_equal_separate_runs():
    def run(rate):
        return fit(rules.kl_shampoo(6, rate), steps=6, sampling="sequential").params

    rates = np.float32([0.01, 0.1])
    np.testing.assert_allclose(jax.vmap(run)(rates), [run(x) for x in rates], atol=2e-3)


def test_many_mapped_factors_are_refreshed_without_a_deadlock():
    rule, rng = rules.scale_by_kl_shampoo(), np.random.default_rng(0)
    grads = [np.float32(rng.normal(size=(3, 2, side, side))) for side in (64, 65, 66)]

    def second_update(grads):
        return rule.update(grads, rule.update(grads, rule.init(grads))[1])[0]

    # A repeated gradient is diagonal in its own basis, so its update has its singular vectors.
    for g, update in zip(grads, jit(jax.vmap(second_update))(grads), strict=True):
        product = g.swapaxes(-1, -2) @ np.asarray(update)
        assert abs(product - product.swapaxes(-1, -2)).max() < 0.01 * abs(product).max()


def test_an_equinox_loop_may_pass_its_whole_model_as_the_parameters():
    model, rule = eqx.nn.MLP(8, 4, 8, 1, key=jax.random.key(0)), rules.kl_shampoo(100)

    @eqx.filter_jit
    def step(model, state):
        value, grads = eqx.filter_value_and_grad(
            lambda model: jnp.mean((jax.vmap(model)(X) - DATA[1]) ** 2)
        )(model)
        updates, state = rule.update(grads, state, model)
        return eqx.apply_updates(model, updates), state, value

    state, values = rule.init(eqx.filter(model, eqx.is_array)), []
    for _ in range(100):
        model, state, value = step(model, state)
        values.append(value)
    assert values[-1] < 0.01 * values[0]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: rules.kl_shampoo(0), "steps must be"),
        (lambda: rules.kl_shampoo(0.001), "steps must be"),
        (lambda: rules.kl_shampoo(10, rate=-1), "rate must be at least 0"),
        (lambda: rules.kl_shampoo(10, max_factor=0), "max_factor must be"),
        (lambda: rules.scale_by_kl_shampoo(b2=1), "b2 must be at least 0 and below 1"),
        (lambda: rules.soap(float("nan")), "learning_rate must be"),
        (lambda: rules.soap(0.1, refresh_every=0), "refresh_every must be"),
    ],
)
def test_a_bad_setting_is_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()
