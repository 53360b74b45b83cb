"""A model with its data."""

from collections.abc import Callable
from typing import NamedTuple

import jax

from jaxgd._core.trees import PyTree
from jaxgd.problems._data import Arrays


class Task(NamedTuple):
    """The arguments of a `Problem` that say what is learnt, and not how long or how well."""

    objective: Callable[..., jax.Array]
    start: Callable[[jax.Array], PyTree]
    batch_size: int
    data: Arrays
    validation: Arrays
