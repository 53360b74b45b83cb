"""Checks of a caller's input. Each error names the argument, what came and what was expected."""

import contextlib
import inspect
import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._core import memory
from jaxgd._core.tracers import is_tracer
from jaxgd._core.trees import PyTree, is_array, is_inexact, named_leaves

MAX_COUNT = 2**31 - 1  # optax counts steps, and JAX indexes rows, in int32


def count(name: str, value: object, minimum: int = 1) -> int:
    """Return a whole number from `minimum` to `MAX_COUNT`. A float such as 1e6 is accepted."""
    if is_tracer(value):
        raise TypeError(f"{name} must be a plain integer, but it is being traced by JAX")
    number = _plain_if_scalar(value)
    if isinstance(number, bool) or not isinstance(number, numbers.Real):
        raise TypeError(f"{name} must be a whole number, got {value!r}")
    if not float(number).is_integer() or not minimum <= float(number) <= MAX_COUNT:
        raise ValueError(
            f"{name} must be a whole number from {minimum} to {MAX_COUNT:,}, got {value!r}"
        )
    return int(float(number))


def optional_count(name: str, value: object, minimum: int = 1) -> int | None:
    """Like `count`, but `None` is accepted."""
    return None if value is None else count(name, value, minimum)


def number_between(name: str, value: object, lower: float, upper: float) -> float:
    """Return a real number strictly between `lower` and `upper`."""
    number = _plain_if_scalar(value)
    if isinstance(number, bool) or not isinstance(number, numbers.Real):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not lower < float(number) < upper:
        below = "finite" if upper == np.inf else f"below {upper:g}"
        expected = below if lower == -np.inf else f"above {lower:g} and {below}"
        raise ValueError(f"{name} must be {expected}, got {value!r}")
    return float(number)


def choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    """Refuse anything but one of `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def function(name: str, value: object) -> None:
    """Refuse what cannot be called."""
    if not callable(value):
        raise TypeError(f"{name} must be a function, got {type(value).__name__}")


def takes(name: str, value: Callable[..., object], *arguments: str) -> None:
    """Refuse, before any work is done, a function that cannot be called with these arguments."""
    with contextlib.suppress(ValueError):  # some built-in functions have no signature
        try:
            inspect.signature(value).bind(*arguments)
        except TypeError as error:
            expected = f"{name}({', '.join(arguments)})"
            raise TypeError(f"{name} must be callable as {expected}: {error}") from None


def is_rule(value: object) -> bool:
    """Whether `value` has the methods of an optax `GradientTransformation`."""
    return hasattr(value, "init") and hasattr(value, "update")


def rule(value: object) -> None:
    """Refuse what is not an optax `GradientTransformation`."""
    if not is_rule(value):
        hint = f"; call it first, as in {_example_call(value)}" if callable(value) else ""
        raise TypeError(f"rule must be an optax GradientTransformation, got {value!r}{hint}")


def _example_call(make: Callable[..., object]) -> str:
    """How to get a rule from a function that makes one."""
    with contextlib.suppress(ValueError):  # some built-in functions have no signature
        if "steps" in inspect.signature(make).parameters:
            return (
                "make(steps=1000). Only train and studies supply the steps themselves; to give "
                "them a lazy rule, pass lambda steps: lazy(make(steps=steps))"
            )
    return "optax.adam(0.01)"


def real_scalar(name: str, value: object) -> jax.Array:
    """Return an objective's result as a floating scalar. Call it while the objective is traced."""
    if isinstance(value, tuple):
        raise TypeError(
            f"{name} must return a scalar, got a tuple of {len(value)}; "
            "pass has_aux=True if it returns (value, aux)"
        )
    if not isinstance(value, jax.Array | np.ndarray | np.generic | float | int):
        raise TypeError(f"{name} must return a scalar, got {type(value).__name__}")
    value = jnp.asarray(value)
    if value.shape != ():
        raise ValueError(
            f"{name} must return a scalar, got an array of shape {value.shape}; "
            "reduce it with sum or mean"
        )
    if not jnp.issubdtype(value.dtype, jnp.floating):
        raise TypeError(f"{name} must return a real floating scalar, got dtype {value.dtype}")
    return value


def validation_value(value: object) -> jax.Array:
    """Return `validation_loss`'s result as a floating scalar.

    Nothing differentiates it, so it may be a count.
    """
    if not (is_array(value) or isinstance(value, int | float)):
        raise TypeError(f"validation_loss must return a scalar, got {type(value).__name__}")
    return real_scalar("validation_loss", jnp.asarray(value) * jnp.float32(1))


def pair(name: str, value: object, expected: str) -> tuple[PyTree, PyTree]:
    """Return the two items that the function `name` gave. `expected` says what they are."""
    if not isinstance(value, tuple | list) or len(value) != 2:
        got = f"{len(value)} items" if isinstance(value, tuple | list) else "a single value"
        raise TypeError(f"{name} must return {expected}, got {got}")
    return value[0], value[1]


def finite(name: str, tree: PyTree) -> None:
    """Refuse NaN and infinity in a tree of concrete arrays. A sharded one is not gathered."""
    for path, leaf in named_leaves(tree, name):
        xp: Any = jnp if isinstance(leaf, jax.Array) and len(leaf.devices()) > 1 else np
        if is_inexact(leaf) and (bad := int(xp.count_nonzero(~xp.isfinite(xp.asarray(leaf))))):
            raise ValueError(
                f"{path} is not finite: {bad:,} of {leaf.size:,} entries are NaN or inf"
            )


def host_only(**options: object) -> None:
    """Refuse options that need the host, for a call under `jit`, `vmap` or `grad`."""
    for name, value in options.items():
        if value is not None and value is not False:
            raise ValueError(f"{name} needs the host, so it cannot be used under jit, vmap or grad")


def fits_in_memory(what: str, size_bytes: float, remedy: str) -> None:
    """Refuse, before allocating it, something that would take over half of the host's memory."""
    if size_bytes < 2**26:  # small runs are spared looking it up
        return
    total = memory.host_bytes()
    if size_bytes > total / 2:
        raise ValueError(
            f"{what} would take {size_bytes / 1e9:,.1f} GB, and this process may use "
            f"{total / 1e9:,.1f} GB of memory; {remedy}"
        )


def _plain_if_scalar(value: object) -> object:
    """The Python number in an array with no axes. Anything else stays as it is."""
    item = getattr(value, "item", None)
    return item() if item is not None and getattr(value, "shape", None) == () else value
