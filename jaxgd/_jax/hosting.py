"""Run a function of jaxgd's from the host, with the caller's code compiled apart from it.

XLA takes about 5 ms to compile a kernel, so a thousand small operations that run once or twice cost
a second, and a compiled loop cannot be interrupted. `launch_hosted` traces its function as `launch`
does, and then `host_program` splits the jaxpr:

- A call marked with `outlined` becomes an executable. Equal calls share one, wherever they stand.
- A loop or a branch that holds such a call is run by Python.
- What lies between is computed by NumPy, or compiled if its arrays are large. It does not depend
  on the caller's code, so the next problem of that size finds it compiled.

Under a transformation `outlined` does nothing, so one implementation serves both.
"""

import contextlib
import contextvars
from collections.abc import Callable, Hashable, Iterator

import jax
import numpy as np

from jaxgd._core import call
from jaxgd._core.trees import PyTree
from jaxgd._jax import host_program, launch, tracing
from jaxgd._jax.callback_errors import may_raise
from jaxgd._jax.jaxprs import Jaxpr, all_equations
from jaxgd._jax.xla_options import XlaOptions

# Both describe the trace in progress.
_outlining = contextvars.ContextVar("outlining", default=False)
_calls_may_raise = contextvars.ContextVar("calls_may_raise", default=False)


def is_outlining() -> bool:
    """Whether `outlined` marks anything in the trace in progress."""
    return _outlining.get()


def outlined(fun: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """Mark `fun`, which calls the caller's code, as one compiled piece of a hosted function."""

    def marked_if_hosted(*args: PyTree) -> PyTree:
        return always_outlined(fun)(*args) if is_outlining() else fun(*args)

    return marked_if_hosted


def always_outlined(fun: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """`outlined`, for a call in a function that is staged now, and may be hosted later."""

    def piece(*args: PyTree) -> PyTree:
        with _set(_outlining, False):
            return fun(*args)

    piece.__name__ = host_program.OUTLINED_NAME
    return jax.jit(piece)


def outlined_map(fun: Callable[[PyTree], PyTree], xs: PyTree) -> PyTree:
    """`lax.map` of a function with outlined calls, as one piece, which saves trips to the host.

    If the caller's code can raise, the calls stay apart, so that an error costs only its own row.
    """
    if _calls_may_raise.get():
        return jax.lax.map(fun, xs)
    return outlined(lambda xs: jax.lax.map(fun, xs))(xs)


def launch_hosted(
    fun: Callable[..., PyTree],
    *args: PyTree,
    cpu_options: XlaOptions = (),
    observer: Callable[[], None] = lambda: None,
    on_error: Callable[[Exception], None] | None = None,
    **static: Hashable,
) -> PyTree:
    """Compute `fun(*args, **static)` from the host, or by `launch` if it must stay whole.

    Small outputs are NumPy's, and an output may be one of the inputs.

    `observer` is called whenever the device has finished a piece, and may raise. With `on_error`,
    an outlined call in which a callback raises gives NaN, and the error goes to `on_error`.
    """
    plan = plan_hosted(fun, *args, cpu_options=cpu_options, **static)
    if plan is None:
        return launch.launch(
            fun, *args, donate=(), cpu_options=cpu_options, meanwhile=None, **static
        )
    with host_program.reporting_to(host_program.Listener(observer, on_error)):
        return plan(*jax.tree.leaves(args))


def plan_hosted(
    fun: Callable[..., PyTree], *args: PyTree, cpu_options: XlaOptions = (), **static: Hashable
) -> Callable[..., PyTree] | None:
    """Split `fun`, and have another core compile its pieces. `None` if it must stay whole.

    The pieces are compiled for the default device, so other placements are left to XLA.
    """

    def build(args: tuple[PyTree, ...]) -> Callable[..., PyTree] | None:
        if not launch.on_default_device(args):
            return None
        leaves, inputs = jax.tree.flatten(args)

        def of_leaves(*leaves: jax.Array) -> PyTree:
            return fun(*jax.tree.unflatten(inputs, leaves), **static)

        with tracing.isolated(call.current()), np.errstate(all="ignore"):
            with _set(_outlining, True), _set(_calls_may_raise, may_raise(args)):
                closed, shapes = jax.make_jaxpr(of_leaves, return_shape=True)(*leaves)
            if _names_devices(closed.jaxpr):
                return None
            compute = host_program.translate(closed, cpu_options)
        outputs = jax.tree.structure(shapes)
        return lambda *leaves: jax.tree.unflatten(outputs, compute(*leaves))

    if jax.config.jax_disable_jit:
        return None
    return launch.cached(build, fun, args, static, ("hosted", cpu_options))


def _names_devices(jaxpr: Jaxpr) -> bool:
    """Whether the caller's code places arrays by itself, as `shard_map` does."""

    def is_placement(x: object) -> bool:
        mesh = getattr(x, "mesh", x)
        if isinstance(mesh, jax.sharding.Mesh | jax.sharding.AbstractMesh):
            return not mesh.empty
        if type(x) is tuple:
            return any(map(is_placement, x))
        return isinstance(x, jax.sharding.Sharding | jax.Device)

    return any(any(map(is_placement, x.params.values())) for x in all_equations(jaxpr))


@contextlib.contextmanager
def _set(variable: contextvars.ContextVar[bool], value: bool) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
