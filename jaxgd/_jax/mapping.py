"""What a traced function needs when `vmap` maps it over its first inputs, read from its jaxpr.

Nothing here is timed, so every process comes to the same figures.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxgd._core.hardware import Hardware
from jaxgd._jax.cost import seconds_of_operation
from jaxgd._jax.jaxprs import (
    AnyJaxpr,
    Atom,
    Jaxpr,
    JaxprEqn,
    Literal,
    Var,
    all_equations,
    bodies_of,
    opened,
)
from jaxgd._jax.staging import Staged

# How the time of an operation in a whole program compares with the estimate for it alone.
_FUSED = 0.5
_WEIGHTS = {
    **dict.fromkeys(("broadcast_in_dim", "reshape", "squeeze", "stop_gradient"), 0.0),
    **dict.fromkeys(("exp", "expm1", "log", "log1p", "logistic", "tanh", "erf"), 1.5),
    **dict.fromkeys(("dot_general", "conv_general_dilated"), 2.0),
    **dict.fromkeys(("sin", "cos", "tan", "atan2", "pow", "erf_inv", "random_bits"), 10.0),
    **dict.fromkeys(("lgamma", "digamma", "sort"), 50.0),
}
_SHARED_READ = 0.25  # a product's reading of a shared number, beside the writing of one
_CALLBACKS = ("pure_callback", "io_callback", "debug_callback")
_CALLBACK_SECONDS = 1e-4
# The operations that XLA fuses into one kernel pay for one launch.
_OPERATIONS_IN_A_KERNEL = 12

Mask = tuple[bool, ...]  # for each of some variables, whether it differs between the copies


@dataclasses.dataclass(frozen=True)
class MappedTime:
    """Rough seconds of a mapped function: `shared` once, and `each` for every copy.

    `wasted` is the part of `each` that is spent on the other branches of a `cond`. A function that
    is not mapped may skip it.
    """

    shared: float = 0.0
    each: float = 0.0
    wasted: float = 0.0

    def __add__(self, other: "MappedTime") -> "MappedTime":
        return MappedTime(
            self.shared + other.shared, self.each + other.each, self.wasted + other.wasted
        )

    def __mul__(self, times: float) -> "MappedTime":
        return MappedTime(self.shared * times, self.each * times, self.wasted * times)

    def of(self, copies: int) -> float:
        """The seconds of so many copies at once."""
        return self.shared + copies * self.each


def mapped_time(fun: Staged, mapped: int, steps: int, hardware: Hardware) -> MappedTime:
    """Estimate the time of `fun`, mapped over its first `mapped` input leaves.

    A jaxpr does not say how often a `while` turns. It is taken to turn as often as makes `steps`
    turns with the loops around it, and at least once.
    """
    jaxpr = fun.program.jaxpr
    mask = tuple(i < mapped for i in range(len(jaxpr.invars)))
    return _Estimator(hardware).of_jaxpr(jaxpr, mask, steps).time


def mapped_bytes(fun: Staged, mapped: int) -> int:
    """Bytes of all the arrays of `fun` that depend on its first `mapped` input leaves."""
    jaxpr = fun.program.jaxpr
    return _bytes_after(jaxpr, jaxpr.invars[:mapped])


def depends_on_each(fun: Staged, inputs: slice) -> bool:
    """Whether the outputs of `fun` depend on every one of these input leaves."""
    jaxpr = fun.program.jaxpr
    live = {x for x in jaxpr.outvars if not isinstance(x, Literal)}
    for equation in reversed(jaxpr.eqns):
        if not live.isdisjoint(equation.outvars):
            live.update(x for x in equation.invars if not isinstance(x, Literal))
    return live.issuperset(jaxpr.invars[inputs])


def names_a_mesh(fun: Staged) -> bool:
    """Whether `fun` places some of its work on a mesh itself."""
    names = (equation.primitive.name for equation in all_equations(fun.program.jaxpr))
    return any(name in ("shard_map", "sharding_constraint") for name in names)


def _bytes_after(jaxpr: Jaxpr, mapped: Sequence[Var]) -> int:
    own, total = set(mapped), 0
    for equation in jaxpr.eqns:
        mask = _mask(equation.invars, own)
        if not any(mask):
            continue
        own.update(equation.outvars)
        total += sum(map(_bytes, equation.outvars))
        for inner in bodies_of(equation):
            pairs = zip(reversed(inner.invars), reversed(mask), strict=False)
            total += _bytes_after(inner, [x for x, is_mapped in pairs if is_mapped])
    return total


class _Estimate(NamedTuple):
    time: MappedTime
    outputs: Mask


class _Estimator:
    """Follows which values are mapped through a jaxpr, as `vmap` does, and adds up the time.

    `steps` is always how many steps the code at hand takes each time that it runs.
    """

    def __init__(self, hardware: Hardware) -> None:
        self._hardware = hardware
        self._known: dict[tuple[int, Mask, float], _Estimate] = {}

    def of_jaxpr(self, given: AnyJaxpr, inputs: Mask, steps: float) -> _Estimate:
        jaxpr = opened(given)
        key = id(jaxpr), inputs, steps
        if key not in self._known:
            own = {x for x, is_mapped in zip(jaxpr.invars, inputs, strict=True) if is_mapped}
            total = MappedTime()
            for equation in jaxpr.eqns:
                time, outputs = self._of_equation(equation, _mask(equation.invars, own), steps)
                pairs = zip(equation.outvars, outputs, strict=True)
                own.update(x for x, is_mapped in pairs if is_mapped)
                total += time
            self._known[key] = _Estimate(total, _mask(jaxpr.outvars, own))
        return self._known[key]

    def _of_equation(self, equation: JaxprEqn, inputs: Mask, steps: float) -> _Estimate:
        name, count = equation.primitive.name, len(equation.outvars)
        if name == "scan":
            return self._of_scan(equation, inputs, steps)
        if name == "while":
            return self._of_while(equation, inputs, steps)
        if name == "cond":
            return self._of_cond(equation, inputs, steps)
        if name == "custom_vmap_call" and all(map(_is_flag, equation.outvars)):
            return _Estimate(MappedTime(), (False,) * count)  # a flag that joins all the copies
        outputs = (any(inputs),) * count
        bodies = [] if name.startswith("scatter") else list(bodies_of(equation))
        if not bodies:
            return _Estimate(self._of_operation(equation, inputs), outputs)
        if [(len(x.invars), len(x.outvars)) for x in bodies] == [(len(inputs), count)]:
            return self.of_jaxpr(bodies[0], inputs, steps)
        times = [self.of_jaxpr(x, (any(inputs),) * len(x.invars), steps).time for x in bodies]
        return _Estimate(max(times, key=lambda time: time.of(1)), outputs)

    def _of_scan(self, equation: JaxprEqn, inputs: Mask, steps: float) -> _Estimate:
        body, length = opened(equation.params["jaxpr"]), equation.params["length"]
        # What is scanned over has one more axis outside the loop, and the constants come first.
        carried = sum(map(_same_rank, equation.outvars, body.outvars))
        constants = sum(map(_same_rank, equation.invars, body.invars)) - carried
        steps_in_a_turn = max(1, steps / max(1, length))
        turn = self._of_turn(body, inputs, slice(constants, constants + carried), steps_in_a_turn)
        return _Estimate(turn.time * length, turn.outputs)

    def _of_while(self, equation: JaxprEqn, inputs: Mask, steps: float) -> _Estimate:
        params = equation.params
        test_constants, inputs = inputs[: params["cond_nconsts"]], inputs[params["cond_nconsts"] :]
        carry = slice(params["body_nconsts"], len(inputs))
        turn = self._of_turn(params["body_jaxpr"], inputs, carry, 1)
        test = self.of_jaxpr(params["cond_jaxpr"], test_constants + turn.outputs, 1)
        if any(test.outputs):  # the copies end at different turns, so all of the carry differs
            inputs = inputs[: carry.start] + (True,) * len(turn.outputs)
            turn = self._of_turn(params["body_jaxpr"], inputs, carry, 1)
        return _Estimate((turn.time + test.time) * steps, turn.outputs)

    def _of_turn(self, body: AnyJaxpr, inputs: Mask, carry: slice, steps: float) -> _Estimate:
        """One turn of a loop, once all that will come to differ in its `carry` does."""
        while True:
            time, outputs = self.of_jaxpr(body, inputs, steps)
            mapped = tuple(a or b for a, b in zip(inputs[carry], outputs, strict=False))
            if mapped == inputs[carry]:
                return _Estimate(time, mapped + outputs[len(mapped) :])
            inputs = inputs[: carry.start] + mapped + inputs[carry.stop :]

    def _of_cond(self, equation: JaxprEqn, inputs: Mask, steps: float) -> _Estimate:
        choice_is_mapped, operands = inputs[0], inputs[1:]
        if choice_is_mapped:  # every branch runs, on a copy of every operand
            operands = (True,) * len(operands)
        branches = [self.of_jaxpr(x, operands, steps) for x in equation.params["branches"]]
        times = [branch.time for branch in branches]
        if not choice_is_mapped:
            outputs = tuple(map(any, zip(*(branch.outputs for branch in branches), strict=True)))
            return _Estimate(max(times, key=lambda time: time.of(1)), outputs)
        total, cheapest = sum(times, MappedTime()), min(times, key=lambda time: time.each)
        wasted = total.each - cheapest.each + cheapest.wasted
        time = dataclasses.replace(total, wasted=wasted)
        return _Estimate(time, (True,) * len(equation.outvars))

    def _of_operation(self, equation: JaxprEqn, inputs: Mask) -> MappedTime:
        launch = self._hardware.seconds_per_operation / _OPERATIONS_IN_A_KERNEL
        seconds = _seconds_of_work(equation, self._hardware)
        if not any(inputs):
            return MappedTime(shared=launch + seconds)
        if equation.primitive.name == "dot_general":
            pairs = zip(equation.invars, inputs, strict=True)
            shared_numbers = sum(_size(x) for x, is_mapped in pairs if not is_mapped)
            launch += shared_numbers * _SHARED_READ * self._hardware.seconds_per_element
        return MappedTime(shared=launch, each=seconds)


def _seconds_of_work(equation: JaxprEqn, hardware: Hardware) -> float:
    """The time of one copy of an operation, without that of starting it."""
    name = equation.primitive.name
    if name in _CALLBACKS:
        return _CALLBACK_SECONDS
    if name == "dynamic_update_slice":  # in place
        return _size(equation.invars[1]) * hardware.seconds_per_element
    if name.startswith(("reduce_", "arg")):
        return _size(equation.invars[0]) * hardware.seconds_per_element
    alone = seconds_of_operation(equation, hardware) - hardware.seconds_per_operation
    return alone * _WEIGHTS.get(name, _FUSED)


def _mask(atoms: Sequence[Atom], mapped: set[Var]) -> Mask:
    return tuple(not isinstance(x, Literal) and x in mapped for x in atoms)


def _shape(atom: Atom) -> tuple[int, ...]:
    return getattr(atom.aval, "shape", ())


def _size(atom: Atom) -> int:
    return math.prod(_shape(atom))


def _bytes(variable: Var) -> int:
    dtype = getattr(variable.aval, "dtype", None)
    return 0 if dtype is None else _size(variable) * dtype.itemsize


def _same_rank(outer: Atom, inner: Atom) -> bool:
    return len(_shape(outer)) == len(_shape(inner))


def _is_flag(variable: Var) -> bool:
    return _shape(variable) == () and getattr(variable.aval, "dtype", None) == np.bool_
