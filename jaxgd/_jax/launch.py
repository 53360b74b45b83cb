"""Run jaxgd's own functions through a bounded cache of executables, keyed on content."""

import collections
import functools
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp

from jaxgd._core import call, debugging, hardware, precision
from jaxgd._core.trees import PyTree, is_key
from jaxgd._jax import tracing
from jaxgd._jax.staging import Staged, stage

CACHE_SIZE = 256


class _Entry:
    """What has been built for a key. Threads that want it wait for one of them."""

    def __init__(self) -> None:
        self.building = threading.Lock()
        self.built: Future[Any] | None = None


_executables: collections.OrderedDict[Hashable, _Entry] = collections.OrderedDict()
_lock = threading.Lock()
_compiler = ThreadPoolExecutor(thread_name_prefix="jaxgd-compile")


def launch(
    fun: Callable[..., PyTree],
    *args: PyTree,
    donate: tuple[int, ...] = (),
    cpu_options: tuple[tuple[str, Any], ...] = (),
    meanwhile: Callable[[], Any] | None = None,
    **static: Hashable,
) -> PyTree:
    """Compute `fun(*args, **static)`, compiling it unless an equal call was compiled before.

    `fun` is a module-level function of jaxgd, and anything of the caller's reaches it as a
    `Staged` inside `args`. Other leaves are arrays. `donate` lists the arguments whose buffers may
    be reused, and `cpu_options` are XLA's options for the CPU back end. If XLA has to compile,
    `meanwhile` is called while it does. Under an outer transformation this is a plain call.

    Unlike `jax.jit`, the cache holds no jaxpr, and so none of the caller's arrays.
    """
    if precision.under_transformation():
        return fun(*args, **static)
    if meanwhile is None or jax.config.jax_disable_jit:
        return prepare(fun, *args, donate=donate, cpu_options=cpu_options, **static)()
    compiled = _compiled(fun, args, static, donate, cpu_options, ahead=True)
    if not compiled.done():
        meanwhile()
    return _execute(compiled, *jax.tree.leaves(args))


def prepare(
    fun: Callable[..., PyTree],
    *args: PyTree,
    donate: tuple[int, ...] = (),
    cpu_options: tuple[tuple[str, Any], ...] = (),
    **static: Hashable,
) -> Callable[[], PyTree]:
    """The call that `launch` makes, compiled but not yet run, to time the two apart."""
    if jax.config.jax_disable_jit:
        return lambda: _as_arrays(fun(*_as_arrays(args), **static))
    compiled = _compiled(fun, args, static, donate, cpu_options, ahead=False)
    leaves = jax.tree.leaves(args)
    return lambda: _execute(compiled, *leaves)


def compile_ahead(
    fun: Callable[..., PyTree],
    *args: PyTree,
    cpu_options: tuple[tuple[str, Any], ...] = (),
    **static: Hashable,
) -> Callable[..., PyTree]:
    """Have another core compile what `launch` needs for arguments like these.

    The function returned waits for that, and then takes the leaves of such arguments.
    """
    return functools.partial(_execute, _compiled(fun, args, static, (), cpu_options, ahead=True))


def cached(
    build: Callable[[], Any],
    fun: Callable[..., PyTree],
    args: tuple[PyTree, ...],
    static: dict[str, Hashable],
    settings: Hashable,
) -> Any:
    """`build()`, or what it gave for an equal call with equal `settings`."""
    return _look_up(lambda: _finished(build()), fun, args, static, settings).result()


def _execute(compiled: Future[Any], *leaves: Any) -> PyTree:
    executable, out_structure = compiled.result()
    return out_structure.unflatten(debugging.unchecked(lambda: executable(*leaves)))


def _compiled(
    fun: Callable[..., PyTree],
    args: tuple[PyTree, ...],
    static: dict[str, Hashable],
    donate: tuple[int, ...],
    cpu_options: tuple[tuple[str, Any], ...],
    ahead: bool,
) -> Future[Any]:
    def start() -> Future[Any]:
        # Tracing reads this thread's settings. Only XLA's part can be left to another.
        finish = _lower(fun, args, static, donate, cpu_options)
        return _compiler.submit(finish) if ahead else _finished(finish())

    return _look_up(start, fun, args, static, (donate, cpu_options))


def _look_up(
    start: Callable[[], Future[Any]],
    fun: Callable[..., PyTree],
    args: tuple[PyTree, ...],
    static: dict[str, Hashable],
    settings: Hashable,
) -> Future[Any]:
    nodes, structure = jax.tree.flatten(args, is_leaf=lambda x: isinstance(x, Staged))
    device = hardware.default_device()
    key = (
        fun,
        structure,
        tuple(x.program.fingerprint if isinstance(x, Staged) else None for x in nodes),
        tuple((jax.typeof(x), _placement(x, device)) for x in jax.tree.leaves(nodes)),
        tuple(static.items()),
        (settings, device, precision.x64_enabled(), _ambient_settings()),
        any(isinstance(x, Staged) for x in nodes) and debugging.switches(),
    )
    with _lock:
        if (entry := _executables.get(key)) is None:
            entry = _executables[key] = _Entry()
            if len(_executables) > CACHE_SIZE:
                _executables.popitem(last=False)
        else:
            _executables.move_to_end(key)
    with entry.building:
        if entry.built is None or (entry.built.done() and entry.built.exception()):
            entry.built = start()
        return entry.built


def _finished(built: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(built)
    return future


def run_once(fun: Callable[..., PyTree], *args: PyTree) -> PyTree:
    """Compute `fun(*args)` as one program, where `fun` may close over anything of the caller's."""
    return launch(_call, stage(fun, *args), jax.tree.leaves(args))


def _call(staged: Staged, leaves: list[Any]) -> PyTree:
    return staged(leaves)


def _as_arrays(tree: PyTree) -> PyTree:
    return jax.tree.map(jnp.asarray, tree)


def on_default_device(tree: PyTree) -> bool:
    """Whether no array of `tree` lies elsewhere, or on a mesh."""
    device = hardware.default_device()
    return jax.sharding.get_abstract_mesh().empty and all(
        _placement(x, device) is None and jax.typeof(x).sharding.mesh.empty
        for x in jax.tree.leaves(tree)
    )


def _placement(x: Any, default_device: Any) -> Hashable:
    sharding = getattr(x, "sharding", None)
    return None if sharding is None or sharding.device_set == {default_device} else sharding


def _ambient_settings() -> Hashable:
    return jax.default_matmul_precision.value, jax.threefry_partitionable.value


def _lower(
    fun: Callable[..., PyTree],
    args: tuple[PyTree, ...],
    static: dict[str, Hashable],
    donate: tuple[int, ...],
    cpu_options: tuple[tuple[str, Any], ...],
) -> Callable[[], tuple[Any, Any]]:
    leaves, structure = jax.tree.flatten(args)
    owners = [i for i, arg in enumerate(args) for _ in jax.tree.leaves(arg)]
    # The executable may keep `flat` alive, so `flat` reaches the jaxprs only through this dict.
    shared: dict[str, Any] = {"in": structure}
    packed = {i: x.dtype for i, x in enumerate(leaves) if _is_packed(x)}

    def unpacked(inputs: Any) -> list[Any]:
        return [x.astype(jnp.float32) if i in packed else x for i, x in enumerate(inputs)]

    def flat(*given: Any) -> list[Any]:
        inputs = [x.astype(packed[i]) if i in packed else x for i, x in enumerate(given)]
        outputs, shared["out"] = jax.tree.flatten(fun(*shared["in"].unflatten(inputs), **static))
        return outputs

    flat.__name__ = fun.__name__
    donated = [i for i, owner in enumerate(owners) if owner in donate and i not in packed]
    with tracing.isolated(call.current()):  # the caller's derivative rules are traced here
        lowered = jax.jit(flat, donate_argnums=donated).lower(*unpacked(leaves))
    del shared["in"]
    options = dict(cpu_options) if cpu_options and hardware.on_cpu(leaves) else None

    def finish() -> tuple[Any, Any]:
        executable = lowered.compile(options)
        return (lambda *x: executable(*unpacked(x))) if packed else executable, shared["out"]

    return finish


def _is_packed(x: Any) -> bool:
    """Whether `x` is a 4-bit array whose layout an executable of this JAX would refuse."""
    if jax.__version_info__ >= (0, 11) or not isinstance(x, jax.Array) or is_key(x):
        return False
    return bool(jax.dtypes.itemsize_bits(x.dtype) < 8)
