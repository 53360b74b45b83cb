"""Small CPU loops owe their speed to XLA's private names. These fail if a release drops one."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxgd
from jaxgd._jax.xla_options import ONE_KERNEL_OPTIONS

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="they are the CPU's")


def test_a_tiny_step_stays_one_call_in_a_loop_that_xla_joins(monkeypatch):
    texts, compile_ = {}, jax.stages.Lowered.compile

    def watched(lowered, *options):
        compiled = compile_(lowered, *options)
        texts[compiled.as_text().split(",")[0]] = compiled.as_text()
        return compiled

    monkeypatch.setattr(jax.stages.Lowered, "compile", watched)
    rows = np.linspace(0, 1, 301)
    jaxgd.train(
        lambda w, x: (w[0] + w[1] * x[0]) ** 2, [1.0, 1], rows, optax.sgd(0.1), batch_size=1
    )
    calls = [x for x in texts["HloModule jit_take_steps"].splitlines() if "xla_cpu_small_call" in x]
    # Only jaxgd's own call is marked as not to be inlined. XLA has marked the others itself.
    assert {"inlineable" in x for x in calls} == {True, False}


def test_a_short_sum_is_a_tree_unless_that_pass_is_off():
    lowered = jax.jit(jnp.sum).lower(jnp.ones(100))
    assert "reduce-window" in lowered.compile().as_text()
    assert "reduce-window" not in lowered.compile(dict(ONE_KERNEL_OPTIONS)).as_text()
