"""What `rules.lazy` refuses, and what a run is told about its tables."""

import contextlib
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxgd
from jaxgd.rules import lazy

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

IDS = np.arange(9) % 4


def loss(p, ids):
    return jnp.mean((p["table"][ids] @ p["w"]) ** 2)


def start(rows=1000, width=4):
    return {"table": np.ones((rows, width), np.float32), "w": np.ones((width, 2), np.float32)}


class _Traced(Exception):
    pass


@pytest.fixture
def trace(monkeypatch):
    """Calls `train` up to the point where it would compile, by which time all has been said."""

    def stop(*args, **options):
        raise _Traced

    def call(rule, loss=loss, x0=None, **options):
        with contextlib.suppress(_Traced):
            jaxgd.train(loss, x0 or start(), IDS, rule, **options)

    monkeypatch.setattr("jaxgd._train.stepper.Stepper.first_state", stop)
    return call


def for_table(rule, other=None):
    return optax.partition({"table": rule, "w": other or optax.sgd(0.1)}, {x: x for x in start()})


def by_size(params):
    return jax.tree.map(lambda x: x.size > 1000, params)


SGD = optax.sgd(0.1)
REFUSED = {
    "lamb, warming up": (optax.lamb(optax.linear_schedule(0, 1, 9)), "norm or a total"),
    "lars": (for_table(optax.lars(0.1)), "norm or a total"),
    "adafactor": (optax.adafactor(0.1), "number of rows"),
    "sm3": (optax.sm3(0.1), "norm or a total"),
    "muon": (optax.contrib.muon(0.1), "norm or a total|mixes the rows"),
    "prodigy": (optax.contrib.prodigy(), "norm or a total"),
    "clipping by units": (optax.chain(optax.adaptive_grad_clip(9.0), SGD), "norm or a total"),
    "centring": (optax.stateless_with_tree_map(lambda g, p: g - g.mean(0)), "number of rows"),
    "a running sum": (optax.stateless_with_tree_map(lambda g, p: g.cumsum(0)), "mixes the rows"),
    "a mask by size": (optax.adamw(0.1, mask=by_size), "number of rows"),
    "MultiSteps": (optax.MultiSteps(SGD, 2), "several steps"),
    "apply_every": (optax.chain(SGD, optax.apply_every(2)), "several steps"),
    "schedule-free": (optax.contrib.schedule_free_sgd(0.1), "over all steps"),
    "lbfgs": (optax.lbfgs(), "not one row for each row"),
    "a line search": (optax.chain(SGD, optax.scale_by_backtracking_linesearch(3)), "line search"),
}
ACCEPTED = {
    "momentum": optax.sgd(0.1, 0.9, nesterov=True),
    "rmsprop": optax.rmsprop(0.1, centered=True),
    "lion": optax.lion(0.1),
    "radam": optax.radam(0.1),
    "amsgrad": optax.amsgrad(0.1),
    "novograd": optax.novograd(0.1),
    "polyak": optax.polyak_sgd(),
    "injected": optax.inject_hyperparams(optax.adamw)(0.1),
    "guarded": optax.apply_if_finite(optax.chain(optax.zero_nans(), optax.adam(0.1)), 3),
    "clipped twice": optax.chain(optax.clip(1.0), optax.clip_by_global_norm(1.0), SGD),
    "clipped afterwards": optax.chain(optax.adagrad(0.1), optax.clip_by_global_norm(1.0)),
    "a frozen table": for_table(optax.set_to_zero()),
    "muon beside it": for_table(SGD, optax.contrib.muon(0.1)),
    "MultiSteps beside it": for_table(SGD, optax.MultiSteps(SGD, 2).gradient_transformation()),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_rule_that_needs_all_rows_is_refused_with_the_reason(trace, name):
    rule, reason = REFUSED[name]
    with pytest.raises(ValueError, match=reason) as error:
        trace(lazy(rule))
    assert "x0['table']" in str(error.value)


@pytest.mark.parametrize("name", ACCEPTED)
def test_a_rule_that_treats_each_row_by_itself_is_accepted_in_silence(trace, name):
    with warnings.catch_warnings(record=True) as caught:
        trace(lazy(ACCEPTED[name]))
    assert not caught


def test_misplaced_lazy_and_an_average_are_refused(trace):
    for rule in (optax.chain(optax.clip(1.0), lazy(SGD)), for_table(lazy(SGD))):
        with pytest.raises(ValueError, match="Wrap the whole rule"):
            trace(rule)
    with pytest.raises(ValueError, match="average cannot be used with lazy"):
        trace(lazy(SGD), average=True)
    with pytest.raises(TypeError, match="call it first"):
        lazy(optax.adam)
    with pytest.raises(TypeError, match=r"lambda steps: lazy\(make\(steps=steps\)\)"):
        lazy(jaxgd.rules.kl_shampoo)


READS = {
    "tied weights": lambda t, ids: (t[ids] @ t.T).sum(),
    "computes with all of it": lambda t, ids: t[ids].sum() + (t**2).sum(),
    "inside scan": lambda t, ids: jax.lax.map(lambda i: t[i], ids).sum(),
    "inside jax.checkpoint": jax.checkpoint(lambda t, ids: t[ids].sum()),
    "not single whole rows": lambda t, ids: t[ids, :2].sum(),
    "no gradient in it": lambda t, ids: jax.lax.stop_gradient(t[ids]).sum(),
    "reads all of it at each step": lambda t, ids: t[ids + (t @ t[0]).argmax()].sum(),
}


@pytest.mark.parametrize("reason", READS)
def test_a_large_leaf_that_a_step_passes_over_is_named_with_the_reason(trace, reason):
    with pytest.warns(RuntimeWarning, match=reason) as caught:
        trace(lazy(SGD), lambda p, ids: READS[reason](p["table"], ids) + p["w"][ids].sum())
    assert ["x0['table']" in str(x.message) for x in caught] == [True]
    assert caught[0].filename == __file__


def test_with_no_table_the_run_says_so_once_and_takes_the_plain_steps():
    def squares(w, ids):
        return jnp.sum(w**2) / 2

    with pytest.warns(RuntimeWarning, match="x0, of shape .* not a table") as caught:
        result = jaxgd.train(squares, np.ones(3), IDS, lazy(SGD), batch_size=5)
    assert len(caught) == 1
    np.testing.assert_allclose(result.params, 0.9**2)


def test_a_run_that_would_gain_tenfold_is_told_once():
    with pytest.warns(RuntimeWarning, match=r"x0\['table'\].*jaxgd.rules.lazy") as caught:
        jaxgd.train(loss, start(200_000), IDS, optax.adam(0.01), batch_size=5)
    assert len(caught) == 1


def test_no_other_run_is_told_and_a_small_one_is_not_examined(trace, monkeypatch):
    large = start(200_000)
    trace(lazy(SGD), x0=large)
    trace(optax.lamb(0.1), x0=large)
    trace(SGD, x0=large, average=True)
    trace(SGD, lambda p, ids: loss(p, ids) + (p["table"] ** 2).sum(), large)
    trace(SGD, lambda p, ids: loss(p, jnp.tile(ids, 5_000)), large)
    monkeypatch.setattr("jaxgd._train.updates.hint.LazyUpdate", None)
    trace(SGD, x0=start(10_000))
