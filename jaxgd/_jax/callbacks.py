"""Let one executable serve programs that differ only in their Python callbacks.

A callback is a new closure in every trace, and an executable keeps the one that it was compiled
with. So a program is compiled with a `Switchboard`'s stand-ins, which pass each call on to the
callback in the same place of the program that is being run.

A callback that a custom derivative rule makes is in no jaxpr until the rule is used, so it gets no
stand-in. It is part of the fingerprint instead, by `identity_of`.
"""

import contextlib
import dataclasses
import functools
import threading
import types
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TypeAlias

from jaxgd._jax.jaxprs import Jaxpr, JaxprEqn, rebuilt

Callback: TypeAlias = Callable[..., object]

CALLBACK_PRIMITIVES = ("pure_callback", "io_callback", "debug_callback")


def callbacks_of(jaxpr: Jaxpr) -> tuple[Callback, ...]:
    """The callback of each equation that has one, at any depth."""
    found: list[Callback] = []

    def note(callback: Callback) -> Callback:
        found.append(callback)
        return callback

    _replace_callbacks(jaxpr, note)
    return tuple(found)


def only_raises(callback: Callback) -> bool:
    """Whether it is one of `equinox.error_if`'s, which compute nothing."""
    function = getattr(callback, "callback_func", None)
    return getattr(function, "__module__", None) == "equinox._errors"


class Switchboard:
    """The callbacks that an executable's stand-ins call at present."""

    def __init__(self) -> None:
        self.callbacks: Sequence[Callback] = ()
        self._stand_ins = 0
        self._in_use = threading.RLock()

    def with_stand_ins(self, jaxpr: Jaxpr) -> Jaxpr:
        """`jaxpr`, with the next stand-ins in the places that `callbacks_of` lists."""

        def stand_in(_: Callback) -> Callback:
            self._stand_ins += 1
            return _StandIn(self, self._stand_ins - 1)

        return _replace_callbacks(jaxpr, stand_in)

    @contextlib.contextmanager
    def connected(self, callbacks: Sequence[Callback]) -> Iterator[None]:
        """Pass calls on to `callbacks`. The device must finish its work within the block."""
        with self._in_use:
            before, self.callbacks = self.callbacks, callbacks
            try:
                yield
            finally:
                self.callbacks = before


@dataclasses.dataclass(frozen=True, eq=False)
class _StandIn:
    board: Switchboard
    place: int

    def __call__(self, *args: object) -> object:
        return self.board.callbacks[self.place](*args)


class _Same:
    """Equal only for one and the same object, which it keeps alive."""

    def __init__(self, target: object) -> None:
        self.target = target

    def __hash__(self) -> int:
        return id(self.target)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and self.target is other.target


def identity_of(value: object) -> Hashable:
    """A key that two callbacks share only if calling one is the same as calling the other.

    A caller's functions must have the same code and the very same variables, since equal values may
    yet change. The wrappers that JAX and Equinox make for each trace never change, and are opened.
    """
    if isinstance(value, _StandIn):
        return _StandIn, value.place
    if isinstance(value, types.MethodType):
        return identity_of(value.__func__), _Same(value.__self__)
    if isinstance(value, types.BuiltinMethodType):  # such as a list's `append`
        return value
    if isinstance(value, functools.partial):
        return identity_of((value.func, value.args, tuple(value.keywords.items())))
    if type(value) is tuple:
        return tuple(map(identity_of, value))
    if isinstance(value, types.FunctionType):
        return value.__code__, _Same(value.__globals__), _variables_of(value)
    if type(value).__name__ == "_FlatCallback" and dataclasses.is_dataclass(value):
        return tuple(identity_of(getattr(value, x.name)) for x in dataclasses.fields(value))
    if type(value) in (str, int, bool) or type(value).__name__ == "PyTreeDef":
        return type(value), value
    return value.hex() if type(value) is float else _Same(value)


def _variables_of(function: types.FunctionType) -> Hashable:
    """What a function reads, beside its arguments and its module's globals."""
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    module = function.__globals__.get("__name__")
    if module == "equinox._errors" and set(cells) in ({"msgs"}, {"msgs", "stack"}):
        return tuple(cells["msgs"].cell_contents)  # the stack serves only Equinox's own `jit`
    if module == "jax._src.debugging":
        contents = [x.cell_contents for x in cells.values()]
        return identity_of(tuple(tuple(x.items()) if type(x) is dict else x for x in contents))
    defaults = function.__defaults__, tuple((function.__kwdefaults__ or {}).items())
    return tuple(map(_Same, cells.values())), identity_of(defaults)


def _replace_callbacks(jaxpr: Jaxpr, replace: Callable[[Callback], Callback]) -> Jaxpr:
    def of_equation(equation: JaxprEqn) -> JaxprEqn:
        if equation.primitive.name not in CALLBACK_PRIMITIVES:
            return equation
        old = equation.params["callback"]
        new = replace(old)
        return (
            equation if new is old else equation.replace(params=equation.params | {"callback": new})
        )

    return rebuilt(jaxpr, of_equation=of_equation)
