"""Refuse a Flax NNX model whose statistics or random streams would go wrong as part of `x0`.

Its variables are known by their classes' names, since jaxgd does not import Flax.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from jaxgd._core.trees import PyTree

_RECIPE = """Train the parameters, and pass the rest as the model state:

    graph, x0, state = nnx.split(model, nnx.Param, ...)

    def loss(params, batch, *, state):
        model = nnx.merge(graph, params, state, copy=True)
        value = ...
        return value, nnx.state(model, nnx.Not(nnx.Param))

    result = jaxgd.train(loss, x0, data, rule, state=state)
    nnx.update(model, result.params, result.state)"""


def refuse_optimised_statistics(x0: PyTree, optimised: Sequence[bool]) -> None:
    """`optimised` has an entry for each leaf of `x0`."""
    chosen = iter(optimised)
    for path, node in jax.tree.leaves_with_path(x0, is_leaf=_is_variable):
        flags = [next(chosen) for _ in jax.tree.leaves(node)]
        if any(flags) and _is_a(node, "BatchStat"):
            raise ValueError(
                f"x0{jax.tree_util.keystr(path)} is a batch statistic of Flax NNX, which the rule "
                f"would treat as a parameter. {_RECIPE}"
            )


@contextlib.contextmanager
def unchanged(model: PyTree) -> Iterator[PyTree]:
    """Refuse a loss that updates a variable in place, since each step would forget the update."""
    nodes = jax.tree.leaves_with_path(model, is_leaf=_is_variable)
    before = [(path, x, jax.tree.leaves(x)) for path, x in nodes if _is_variable(x)]
    yield model
    changed = [
        (path, x)
        for path, x, old in before
        if list(map(id, old)) != list(map(id, jax.tree.leaves(x))) and not _is_a(x, "Param")
    ]
    # A stream that the loss seeds afresh has nothing to remember.
    reseeded = {path[:-1] for path, x in changed if _is_a(x, "RngKey")}
    for path, _ in changed:
        if path[:-1] not in reseeded:
            raise ValueError(
                f"loss changed x0{jax.tree_util.keystr(path)} in place, and each step would forget "
                f"that: dropout would keep one mask, and statistics would never move. {_RECIPE}"
            )


def _is_variable(node: Any) -> bool:
    return _is_a(node, "Variable")


def _is_a(node: Any, name: str) -> bool:
    return any(x.__name__ == name and x.__module__.startswith("flax.") for x in type(node).__mro__)
