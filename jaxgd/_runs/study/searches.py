"""Charge a stochastic run for its line searches, which `train` does not count."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxgd._core.result import Result
from jaxgd._core.trees import PyTree
from jaxgd._methods.staged_rule import line_searches


class _Counted(NamedTuple):
    rule_state: PyTree
    trials: jax.Array


def counting(rule: Any) -> optax.GradientTransformationExtraArgs:
    """`rule`, with the points that its line searches tried added up beside its state."""

    def init(params: PyTree) -> _Counted:
        return _Counted(rule.init(params), jnp.int32(0))

    def update(grads: PyTree, state: _Counted, params: PyTree = None, **extra: Any) -> Any:
        full = optax.with_extra_args_support(rule)
        updates, new = full.update(grads, state.rule_state, params, **extra)
        tried = sum(search.info.num_linesearch_steps for search in line_searches(new))
        return updates, _Counted(new, state.trials + jnp.int32(tried))

    return optax.GradientTransformationExtraArgs(init, update)


def charged(result: Result) -> Result:
    """The result of a counting rule. Only the total is known, so the records share it evenly."""
    rule_state, trials = result.rule_state
    history = result.history

    def cost(steps: jax.Array) -> jax.Array:
        return steps + jnp.rint(steps / history.step[-1] * trials).astype(steps.dtype)

    history = dataclasses.replace(history, evaluations=cost(history.step))
    spent = cost(result.steps)
    return dataclasses.replace(result, rule_state=rule_state, evaluations=spent, history=history)
