"""Mark a rule as one that `train` applies to a table only in the rows that a batch read."""

import contextlib
import contextvars
from collections.abc import Iterator

import optax

from jaxgd._core import checks
from jaxgd._core.trees import PyTree

_is_hidden = contextvars.ContextVar("is_hidden", default=False)


class Lazy(optax.GradientTransformationExtraArgs):
    """What `lazy` returns. `train` knows it by its class, and applies `rule` by rows."""

    rule: optax.GradientTransformation


def lazy(rule: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """`rule`, applied to each table only in the rows that the batch read.

    A table is a leaf that the loss reads only by gathering whole rows, as `table[ids]`, `jnp.take`,
    an embedding layer and a sparse batch's `x @ w` do. A step of `train` or of a study then costs
    what it touches, however long the table is. Other leaves get `rule` as usual.

    SGD and Adagrad take the same steps as without `lazy`. Momentum, Adam and weight decay become
    lazy, as PyTorch's `SparseAdam` is: a row and its state wait until the row is read again.
    Adam's bias correction and schedules still count every step.

    Repeated ids add their gradients. Negative ids and those out of range mean what they mean to
    JAX, and an id whose gradient JAX drops moves no row. A `jit` or a cast before the gather does
    no harm, and a table may be split by rows over devices. In a study or under `jit`, a run that
    diverges returns `x0` if its tables hold over 1 MB.

    The state is that of `rule`. In `minimize` or a loop of your own, this is just `rule`.

    Args:
        rule: The whole rule, which may be a chain or a partition. `train` refuses one that mixes a
            table's rows, such as LAMB, or that accumulates its gradients over several steps.

    Example:
        >>> import numpy as np, optax
        >>> rule, ids = jaxgd.rules.lazy(optax.adamw(0.5, weight_decay=0.5)), np.array([2, 0, 2])
        >>> result = jaxgd.train(lambda table, i: table[i].mean(), np.ones(4), ids, rule)
        >>> print(result.params.round(3))
        [0.25 1.   0.25 1.  ]
    """
    checks.rule(rule)
    if isinstance(rule, Lazy):
        return rule

    def init(params: PyTree) -> PyTree:
        if _is_hidden.get():
            raise ValueError(
                "lazy has no effect inside another rule. Wrap the whole rule, as in "
                "lazy(optax.chain(...)) or lazy(optax.partition(...))."
            )
        return rule.init(params)

    # `MultiSteps` takes extra arguments, though it is not of the class that says so.
    is_multi = isinstance(rule, optax.MultiSteps)
    marked = Lazy(init, (rule if is_multi else optax.with_extra_args_support(rule)).update)
    marked.rule = rule
    return marked


@contextlib.contextmanager
def refusing_hidden_lazy(rule: optax.GradientTransformation) -> Iterator[None]:
    """A context in which `rule.init` raises if `lazy` wraps only a part of `rule`."""
    token = _is_hidden.set(not isinstance(rule, Lazy))
    try:
        yield
    finally:
        _is_hidden.reset(token)
