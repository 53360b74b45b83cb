"""Studies of a loss that is a mean over unmasked tokens, and not over rows."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxgd
from tests.studies.problems import any_winner, rates

pytestmark = any_winner

TOKENS = np.array([1, 1, 10, 10, 0, 0, 3])  # in each row
MASK = 1.0 * (np.arange(10) < TOKENS[:, None])
TARGETS = np.array([0.0, 0, 1, 1, 5, 5, 2])
GRID = rates(0.5, 1)


def masked(p, batch):
    mask, targets = batch
    return jnp.sum(mask * (p - targets[:, None]) ** 2 / 2) / jnp.sum(mask)


def tokens(batch):
    return jnp.sum(batch[0])


def sweep(**options):
    options = {"data": (MASK, TARGETS), "steps": 1, "sampling": "sequential"} | options
    return jaxgd.sweep(masked, np.zeros(()), optax.sgd, GRID, **options)


@pytest.mark.parametrize("validation", [None, (MASK, TARGETS)])
def test_weight_gives_the_step_and_the_score_of_all_tokens(validation):
    # The second of the scored batches has a piece with no tokens, whose mean is 0/0.
    study = sweep(batch_size=4, microbatch=2, weight=tokens, validation=validation)
    for candidate in study.candidates:
        p = candidate.settings["learning_rate"] * 20 / 22
        assert_allclose(candidate.result.params, p)
        assert_allclose(candidate.value, np.average((p - TARGETS) ** 2 / 2, weights=TOKENS))


def test_a_batch_with_no_tokens_adds_nothing_to_the_score():
    value = sweep(batch_size=2, weight=tokens).best.value  # the first batch leaves p at 0
    assert_allclose(value, np.average(TARGETS**2 / 2, weights=TOKENS))


def test_without_weight_microbatches_are_refused_and_the_score_warns():
    with (
        pytest.warns(RuntimeWarning, match="not a mean over rows.*weight="),
        pytest.raises(ValueError, match="microbatch changes .* pass weight="),
    ):
        sweep(batch_size=4, microbatch=2)
