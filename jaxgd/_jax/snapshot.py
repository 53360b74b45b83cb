"""Keep a staged function for later, out of reach of what the caller then changes."""

import dataclasses
from typing import TypeVar

import jax
import numpy as np

from jaxgd._core.trees import PyTree
from jaxgd._jax.callbacks import only_raises
from jaxgd._jax.jaxprs import rebuilt
from jaxgd._jax.staging import Staged

_Tree = TypeVar("_Tree")


def snapshot(tree: _Tree) -> _Tree:
    """`tree`, where each `Staged` has its own copy of the NumPy arrays that its bodies captured."""

    def copied(function: PyTree) -> PyTree:
        if not _is_staged(function) or not function.program.fingerprint.embedded_bytes:
            return function
        jaxpr = rebuilt(function.program.jaxpr, of_constant=_own_copy)
        return Staged(function.constants, dataclasses.replace(function.program, jaxpr=jaxpr))

    return jax.tree.map(copied, tree, is_leaf=_is_staged)


def runs_callers_python(tree: PyTree) -> bool:
    """Whether a `Staged` in `tree` will call the caller's code, which no snapshot can hold."""
    programs = [x.program for x in jax.tree.leaves(tree, is_leaf=_is_staged) if _is_staged(x)]
    return any(
        x.python is not None or x.uses_rules or not all(map(only_raises, x.callbacks))
        for x in programs
    )


def _is_staged(node: object) -> bool:
    return isinstance(node, Staged)


def _own_copy(constant: PyTree) -> PyTree:
    return np.array(constant) if isinstance(constant, np.ndarray) and constant.ndim else constant
