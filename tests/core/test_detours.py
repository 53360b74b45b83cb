"""`optax.lookahead` and `optax.contrib.sam` in `train`, `minimize` and studies, against a loop."""

import functools
import logging

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxgd
from tests.train.problems import batches_of, regression, squared_error

DATA = regression(100)
ADVERSARY = optax.chain(optax.contrib.normalize(), optax.sgd(0.1))


def lookahead(rate=0.1):
    return optax.lookahead(optax.sgd(rate, momentum=0.5), sync_period=3, slow_step_size=0.5)


def sam(rate=0.1, **options):
    return optax.contrib.sam(optax.sgd(rate, momentum=0.5), ADVERSARY, sync_period=3, **options)


RULES = {
    "lookahead": lookahead,
    "sam": sam,
    "opaque": functools.partial(sam, opaque_mode=True),
}
each_rule = pytest.mark.parametrize("name", RULES)


def by_hand(name, batches, rule=None, loss=squared_error):
    """The answer after each step, as optax's manual gets it, and the loss that each step saw."""
    rule, answers, losses = rule or RULES[name](), [np.zeros(3)], []
    with jax.enable_x64():
        params = jnp.zeros(3)
        if name == "lookahead":
            params = optax.LookaheadParams.init_synced(params)
        state, value_and_grad = rule.init(params), jax.value_and_grad(loss)
        for step, batch in enumerate(batches, 1):
            value, grad = value_and_grad(getattr(params, "fast", params), batch)
            extra = {"grad_fn": lambda w, _, batch=batch: value_and_grad(w, batch)[1]}
            updates, state = rule.update(grad, state, params, **(extra if name == "opaque" else {}))
            params = optax.apply_updates(params, updates)
            is_adversarial = name == "sam" and step % 3
            answers.append(answers[-1] if is_adversarial else getattr(params, "slow", params))
            losses.append(value)
    return np.array(answers), np.array(losses)


def minibatches(steps, data=DATA):
    return [[x[rows] for x in data] for rows in batches_of(100, 10, steps)]


def train(rule, x0=None, data=DATA, loss=squared_error, **options):
    x0 = np.zeros(3) if x0 is None else x0
    return jaxgd.train(loss, x0, data, rule, batch_size=10, record_params=True, **options)


@each_rule
def test_train_matches_the_loop_unbroken_and_resumed_between_syncs(name, tmp_path):
    answers, losses = by_hand(name, minibatches(14))
    first = train(RULES[name](), steps=7, checkpoint=tmp_path)
    assert_array_equal(jaxgd.restore(tmp_path, np.zeros(3)).params, first.params)
    result = train(RULES[name](), steps=14, checkpoint=tmp_path)
    assert_allclose(result.history.params, answers, rtol=1e-12)
    assert_allclose(result.history.value[1:], losses, rtol=1e-12)
    assert_array_equal(result.params, train(RULES[name](), steps=14).params)
    assert result.evaluations == 14 * (3 if name == "opaque" else 1)


@each_rule
def test_minimize_matches_the_loop_and_goes_on_from_its_rule_state(name):
    answers, _ = by_hand(name, [DATA] * 14)
    options = {"args": (DATA,), "max_steps": 7, "tol": 0, "record_params": True}
    first = jaxgd.minimize(squared_error, np.zeros(3), RULES[name](), **options)
    assert_allclose(first.history.params, answers[:8], rtol=1e-12)
    errors = answers[:8] @ DATA[0].T - DATA[1]
    assert_allclose(first.history.value, np.mean(errors**2, axis=1) / 2, rtol=1e-12)
    rest = jaxgd.minimize(
        squared_error, first.params, RULES[name](), rule_state=first.rule_state, **options
    )
    assert_allclose(rest.params, answers[14], rtol=1e-12)


def test_minimize_converges_though_the_slow_weights_rest_for_long():
    rule = optax.lookahead(optax.sgd(0.1), sync_period=250, slow_step_size=0.9)
    result = jaxgd.minimize(squared_error, np.zeros(3), rule, args=(DATA,))
    assert result.converged
    assert_allclose(result.params, np.linalg.lstsq(*DATA)[0], rtol=1e-7)


def test_under_vmap_a_stop_rule_looks_only_at_syncs():
    def fit(rate):
        stop = jaxgd.stop.param_change(0.02)
        return jaxgd.minimize(squared_error, jnp.zeros(3), lookahead(rate), args=(DATA,), stop=stop)

    results = jax.vmap(fit)(jnp.array([0.1, 0.2]))
    for rate, steps, params in zip([0.1, 0.2], results.steps, results.params, strict=True):
        answers = by_hand("lookahead", [DATA] * 60, lookahead(rate))[0][::3]
        syncs = 1 + (np.abs(np.diff(answers, axis=0)).max(1) < 0.02).argmax()
        assert steps == 3 * syncs
        assert_allclose(params, answers[syncs], rtol=1e-5)


@each_rule
@pytest.mark.filterwarnings("ignore:The best of .* is at the edge")
def test_a_study_matches_the_loop(name):
    options = {"data": DATA, "batch_size": 10, "steps": 8}
    study = jaxgd.sweep(squared_error, np.zeros(3), RULES[name], {"rate": [0.1, 0.03]}, **options)
    assert len(study.ranking) == 2
    for candidate in study.ranking:
        answers, _ = by_hand(name, minibatches(8), RULES[name](**candidate.settings))
        assert_allclose(candidate.runs[0].result.params, answers[-1], rtol=1e-10)


def test_opaque_sam_takes_its_gradients_in_pieces_of_which_some_are_masked():
    def masked(w, batch):
        x, y, mask = batch
        return jnp.sum(mask * (x @ w - y) ** 2) / mask.sum()

    data = (*DATA, np.random.default_rng(0).random(100) < 0.6)
    rule = optax.chain(optax.clip(1.0), RULES["opaque"]())
    batches = minibatches(8, data)
    assert any(not mask.reshape(5, 2).any(1).all() for *_, mask in batches)
    result = train(rule, None, data, masked, steps=8, microbatch=2, weight=lambda b: b[2].sum())
    assert_allclose(result.history.params, by_hand("opaque", batches, rule, masked)[0], rtol=1e-10)


def test_patience_waits_for_a_sync(caplog):
    with caplog.at_level(logging.WARNING):
        result = train(lookahead(), steps=14, validation=DATA, validate_every=1, patience=1)
    assert (result.status.name, caplog.records) == ("MAX_STEPS", [])


def test_what_cannot_work_is_refused():
    with pytest.raises(ValueError, match="x0 must be the plain parameters"):
        train(lookahead(), optax.LookaheadParams.init_synced(np.zeros(3)))
    with pytest.raises((TypeError, ValueError), match="must be the outermost rule"):
        train(optax.chain(optax.add_decayed_weights(0.1), lookahead()))
    with pytest.raises(ValueError, match="schedule-free rule has an answer of its own"):
        train(optax.lookahead(optax.contrib.schedule_free_sgd(0.1), 3, 0.5))
    with pytest.raises(ValueError, match="as lookahead and sam do"):
        table, ids = np.zeros((1000, 2)), np.arange(100)
        train(jaxgd.rules.lazy(lookahead()), table, ids, lambda w, ids: w[ids].sum())
    with pytest.raises(ValueError, match="bounds cannot be used"):
        jaxgd.minimize(squared_error, np.zeros(3), sam(), args=(DATA,), bounds=(-1, 1))
