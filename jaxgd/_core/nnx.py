"""Treat a Flax NNX model in `x0` as Flax's own loop would, or refuse it where jaxgd cannot.

Its variables are known by their classes' names, since jaxgd does not import Flax.
"""

import contextlib
from collections.abc import Iterator, Sequence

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


def trained_leaves(x0: PyTree, given: PyTree, allowed: Sequence[bool]) -> tuple[bool, ...]:
    """Which of the `allowed` leaves of `x0` are optimised: of an NNX model, only its `Param`s.

    `given` is `x0` as the caller passed it, in which shared variables are still one object.
    """
    nodes = jax.tree.leaves_with_path(x0, is_leaf=_is_variable)
    if not any(_is_a(node, "Param") or _is_a(node, "BatchStat") for _, node in nodes):
        return tuple(allowed)
    modules = jax.tree.leaves_with_path(x0, is_leaf=lambda x: _is_a(x, "Module"))
    roots = [path for path, node in modules if _is_a(node, "Module")]
    remaining, trained, trained_paths = iter(allowed), [], set()
    for path, node in nodes:
        flags = [next(remaining) for _ in jax.tree.leaves(node)]
        if any(flags) and _is_a(node, "BatchStat"):
            raise ValueError(
                f"x0{jax.tree_util.keystr(path)} is a batch statistic of Flax NNX, which the rule "
                f"would treat as a parameter. {_RECIPE}"
            )
        is_of_flax = _is_variable(node) or any(path[: len(root)] == root for root in roots)
        if is_of_flax and not _is_a(node, "Param"):
            flags = [False] * len(flags)
        if any(flags):
            trained_paths.add(path)
        trained += flags
    _refuse_shared(given, trained_paths)
    return tuple(trained)


def _refuse_shared(x0: PyTree, trained: set[jax.tree_util.KeyPath]) -> None:
    """As a pytree, a model has a separate copy of a shared variable at each of its paths."""
    first_paths: dict[int, jax.tree_util.KeyPath] = {}
    for path, node in jax.tree.leaves_with_path(x0, is_leaf=_is_variable):
        if not _is_variable(node):
            continue
        first = first_paths.setdefault(id(node), path)
        if first != path and trained & {first, path}:
            raise ValueError(
                f"x0{jax.tree_util.keystr(first)} and x0{jax.tree_util.keystr(path)} are one "
                f"variable of Flax NNX, and would come apart as two. {_RECIPE}"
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


def _is_variable(node: object) -> bool:
    return _is_a(node, "Variable")


def _is_a(node: object, name: str) -> bool:
    """Whether `node` is an instance of the class of Flax NNX that has this name."""
    return any(
        x.__name__ == name and x.__module__.startswith("flax.nnx") for x in type(node).__mro__
    )
