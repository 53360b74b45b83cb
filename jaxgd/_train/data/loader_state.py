"""The state of a loader that has `get_state` and `set_state`, as JSON and never as a pickle."""

import base64
from typing import Any

import jax
import numpy as np

from jaxgd._core.trees import host_array, is_key


def has_state(x: Any) -> bool:
    return callable(getattr(x, "get_state", None)) and callable(getattr(x, "set_state", None))


def encoded(state: Any) -> Any:
    """A copy of `state` in JSON's types, in which each list names what it stands for."""
    if state is None or type(state) in (bool, int, float, str):
        return state
    if isinstance(state, bytes):
        return ["bytes", base64.b64encode(state).decode()]
    if is_key(state):
        return ["key", encoded((host_array(state), str(jax.random.key_impl(state))))]
    if isinstance(state, np.ndarray | np.generic | jax.Array) and state.dtype.kind in "biufcSU":
        kind = "scalar" if isinstance(state, np.generic) else "array"
        return [kind, encoded((np.asarray(state).tobytes(), state.dtype.str, state.shape))]
    if isinstance(state, dict):
        return ["dict", encoded(list(state.items()))]
    if type(state) in (list, tuple):
        return [type(state).__name__, list(map(encoded, state))]
    raise TypeError(
        "the loader's get_state must return bytes, text, numbers or arrays, or dicts, lists and "
        f"tuples of them, so that a checkpoint can hold it; got a {type(state).__name__}"
    )


def decoded(stored: Any) -> Any:
    if not isinstance(stored, list):
        return stored
    kind, content = stored
    if kind == "bytes":
        return base64.b64decode(content)
    if kind in ("list", "tuple"):
        return (list if kind == "list" else tuple)(map(decoded, content))
    parts = decoded(content)
    if kind == "dict":
        return dict(parts)
    if kind == "key":
        return jax.random.wrap_key_data(parts[0], impl=parts[1])
    array = np.frombuffer(parts[0], parts[1]).reshape(parts[2]).copy()
    return array[()] if kind == "scalar" else array
