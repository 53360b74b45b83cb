"""A loader's own state: the methods that get and set it, and its form in JSON, never a pickle."""

import base64
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

from jaxgd._core.trees import host_array, is_key

Json: TypeAlias = bool | int | float | str | list[Any] | dict[str, Any] | None


class StateMethods(NamedTuple):
    """`get_state` and `set_state`, or else `state_dict` and `load_state_dict`."""

    get: Callable[[], object]
    set: Callable[[object], object]
    is_state_dict: bool


def state_methods(owner: object) -> StateMethods | None:
    """The methods with which a loader or its iterator saves its state, if it has them."""
    for getter, setter in (("get_state", "set_state"), ("state_dict", "load_state_dict")):
        get, set_ = getattr(owner, getter, None), getattr(owner, setter, None)
        if callable(get) and callable(set_):
            return StateMethods(get, set_, is_state_dict=getter == "state_dict")
    return None


def forget_loaded_state(loader: object) -> None:
    """Clear the state that a Hugging Face data set would load again in any later run."""
    if any(x.__module__ == "datasets.iterable_dataset" for x in type(loader).__mro__):
        loader.load_state_dict({})  # type: ignore[attr-defined]


def encoded(state: object) -> Json:
    """A copy of `state` in JSON's types, in which each list names what it stands for."""
    if state is None or type(state) in (bool, int, float, str):
        return state  # type: ignore[return-value]
    if isinstance(state, dict):
        return ["dict", ["list", [["tuple", [encoded(k), encoded(x)]] for k, x in state.items()]]]
    if isinstance(state, list | tuple) and type(state) in (list, tuple):
        return [type(state).__name__, list(map(encoded, state))]
    if isinstance(state, bytes):
        return ["bytes", base64.b64encode(state).decode()]
    if isinstance(state, jax.Array) and is_key(state):
        return ["key", encoded((host_array(state), str(jax.random.key_impl(state))))]
    if isinstance(state, np.ndarray | np.generic | jax.Array) and state.dtype.kind in "biufcSU":
        kind = "scalar" if isinstance(state, np.generic) else "array"
        return [kind, encoded((np.asarray(state).tobytes(), state.dtype.str, state.shape))]
    if "torch" in sys.modules and isinstance(state, sys.modules["torch"].Tensor):
        return ["tensor", encoded(np.asarray(state))]
    raise TypeError(
        "the loader's get_state must return bytes, text, numbers or arrays, or dicts, lists and "
        f"tuples of them, so that a checkpoint can hold it; got a {type(state).__name__}"
    )


def decoded(stored: Json) -> Any:
    """A new copy of the state that `encoded` was given."""
    if not isinstance(stored, list):
        return stored
    kind, content = stored
    if kind == "bytes":
        return base64.b64decode(content)
    if kind == "list":
        return list(map(decoded, content))
    if kind == "tuple":
        return tuple(map(decoded, content))
    parts = decoded(content)
    if kind == "dict":
        return dict(parts)
    if kind == "tensor":
        return sys.modules["torch"].from_numpy(parts) if "torch" in sys.modules else parts
    if kind == "key":
        data, impl = parts
        return jax.random.wrap_key_data(data, impl=impl)
    buffer, dtype, shape = parts
    array = np.frombuffer(buffer, dtype).reshape(shape).copy()
    return array[()] if kind == "scalar" else array
