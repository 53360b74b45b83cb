"""A function that is costly to compile, as two programs: itself and its pullback.

An ODE solver takes seconds to compile, and its second derivative ten times as long. In this form
every hosted function shares the same two executables, and no derivative is traced a second time.
Curvature then comes from differences of gradients.
"""

import collections
import dataclasses
import itertools
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import NoReturn

import jax

from jaxgd._core import precision
from jaxgd._core.trees import Array, PyTree
from jaxgd._jax.callbacks import identity_of
from jaxgd._jax.fixed_rules import names_of_fixed_rules
from jaxgd._jax.hosting import always_outlined
from jaxgd._jax.jaxprs import Jaxpr, JaxprEqn, all_equations, bodies_of
from jaxgd._jax.snapshot import snapshot
from jaxgd._jax.staging import Staged, stage
from jaxgd._jax.zero_products import may_have_nan_slope, with_zero_products

# Inside loops. diffrax's simplest solver has more, and a Runge-Kutta step written by hand has half.
COSTLY_EQUATIONS = 200
KEPT_PULLBACKS = 8
LARGEST_KEPT_BYTES = 2**23  # of the caller's data that a kept pullback holds

Function = Callable[[PyTree], PyTree]

_pullbacks: collections.OrderedDict[Hashable, Staged] = collections.OrderedDict()
_lock = threading.Lock()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TwoPrograms:
    """A function from params to an array and `aux`. It has one derivative, in reverse mode.

    Attributes:
        forward: The function.
        pullback: From `forward.constants`, the params and a cotangent of the array to a cotangent
            of the params.
    """

    forward: Staged
    pullback: Staged

    @property
    def out_shape(self) -> PyTree:
        return self.forward.out_shape

    def __call__(self, params: PyTree) -> tuple[jax.Array, PyTree]:
        return _evaluate(self, params)


def as_two_programs(
    fun: Function, staged: Staged, params: PyTree, reversible: Callable[[Function], Function]
) -> TwoPrograms:
    """Add a pullback to `staged`, which is `fun`. `reversible` adapts what reverse mode refuses.

    To trace a pullback takes seconds too, so an earlier one is used if it is sure to be the same.
    """
    program, rules = staged.program, names_of_fixed_rules(staged.program.jaxpr)

    def trace_pullback(adapt: Callable[[Function], Function]) -> Staged:
        def pull(constants: tuple[Array, ...], params: PyTree, cotangent: jax.Array) -> PyTree:
            # A jaxpr keeps the first trace of each rule, which for the caller's own may be stale.
            function = adapt(fun if rules is None else Staged(constants, program))
            return jax.vjp(lambda params: function(params)[0], params)[1](cotangent)[0]

        guarded = with_zero_products(pull) if may_have_nan_slope(staged) else pull
        return stage(guarded, staged.constants, params, staged.out_shape[0])

    key = program.fingerprint, rules, identity_of(program.callbacks), precision.x64_enabled()
    if (pullback := _pullbacks.get(key)) is None:
        try:
            pullback = trace_pullback(lambda function: function)
        except ValueError:  # as for a `while_loop`; any other fault is raised again
            pullback = trace_pullback(reversible)
        pullback = snapshot(pullback)
    if rules is not None and program.fingerprint.embedded_bytes <= LARGEST_KEPT_BYTES:
        with _lock:
            _pullbacks[key] = pullback
            _pullbacks.move_to_end(key)
            if len(_pullbacks) > KEPT_PULLBACKS:
                _pullbacks.popitem(last=False)
    return TwoPrograms(staged, pullback)


def is_costly(jaxpr: Jaxpr) -> bool:
    """Whether its loops hold so much code that each program made of it compiles for seconds."""
    counted = itertools.islice(_equations_in_loops(jaxpr), COSTLY_EQUATIONS)
    return len(list(counted)) == COSTLY_EQUATIONS


def _equations_in_loops(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    for equation in jaxpr.eqns:
        is_loop = equation.primitive.name in ("while", "scan")
        for body in bodies_of(equation):
            yield from all_equations(body) if is_loop else _equations_in_loops(body)


def has_two_programs(tree: PyTree) -> bool:
    """Whether any function in `tree` is in that form."""
    nodes = jax.tree.leaves(tree, is_leaf=lambda x: isinstance(x, TwoPrograms))
    return any(isinstance(x, TwoPrograms) for x in nodes)


@jax.custom_vjp
def _evaluate(function: TwoPrograms, params: PyTree) -> tuple[jax.Array, PyTree]:
    return _call_apart(function.forward, params)


def _forward(function: TwoPrograms, params: PyTree) -> tuple[PyTree, tuple[TwoPrograms, PyTree]]:
    return _call_apart(function.forward, params), (function, params)


def _backward(saved: tuple[TwoPrograms, PyTree], cotangents: PyTree) -> tuple[None, PyTree]:
    function, params = saved
    return None, _call_apart(function.pullback, function.forward.constants, params, cotangents[0])


_evaluate.defvjp(_forward, _backward)


@jax.custom_jvp
def _call_apart(staged: Staged, *args: PyTree) -> PyTree:
    return always_outlined(Staged.__call__)(staged, *args)


@_call_apart.defjvp
def _refuse(*_: object) -> NoReturn:
    raise NotImplementedError("a costly function has no second derivative")
