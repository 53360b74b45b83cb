"""Run jaxgd's own functions through a bounded cache of executables, keyed on content.

The arrays that a staged function captured are inputs of its executables, so the cache does not
hold them, and its callbacks are looked up at each run. But what a jitted function or a derivative
rule captured is compiled in. So the cache is bounded both in entries and in such embedded data.
"""

import collections
import dataclasses
import functools
import threading
import weakref
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._core import call, debugging, hardware, memory, precision
from jaxgd._core.trees import Array, PyTree, Shaped
from jaxgd._jax.callbacks import Callback, Switchboard
from jaxgd._jax.lowering import Executable, lower
from jaxgd._jax.staging import Staged, stage
from jaxgd._jax.xla_options import XlaOptions

CACHE_SIZE = 256
# The most embedded data in entries that no call is using. XLA keeps two or three copies of it.
MAX_EMBEDDED_BYTES = 2**26
_SHARE_OF_MEMORY_IF_RECURRING = 1 / 32

OfLeaves: TypeAlias = Callable[..., PyTree]  # a function that takes the leaves of its arguments


class _Entry:
    """What has been built for a key. Threads that want it wait for one of them to build it.

    Attributes:
        embedded_bytes: The caller's data that it keeps alive.
        is_recurring: Whether it was dropped for that data once, and then needed again.
        board: Connects what has been built to the callbacks of whoever runs it.
    """

    def __init__(self, embedded_bytes: int, is_recurring: bool) -> None:
        self.embedded_bytes = embedded_bytes
        self.is_recurring = is_recurring
        self.building = threading.Lock()
        self.built: Future[OfLeaves | None] | None = None
        self.board = Switchboard()
        self.last_user: weakref.ref[call.Call] | None = None

    @property
    def is_in_use(self) -> bool:
        user = None if self.last_user is None else self.last_user()
        return user is not None and not user.has_ended


@dataclasses.dataclass(frozen=True)
class _Found:
    """What the cache has for one call, with that call's callbacks."""

    built: Future[OfLeaves | None]
    board: Switchboard
    callbacks: tuple[Callback, ...]

    def __call__(self, *leaves: Array) -> PyTree:
        run = self.built.result()
        assert run is not None
        if not self.callbacks:
            return run(*leaves)
        with self.board.connected(self.callbacks):
            outputs = jax.block_until_ready(run(*leaves))
            if not jax.tree.leaves(outputs):  # there was nothing to wait for
                jax.effects_barrier()
            return outputs


# The least recently used come first.
_executables: collections.OrderedDict[Hashable, _Entry] = collections.OrderedDict()
_hashes_of_dropped: collections.deque[int] = collections.deque(maxlen=CACHE_SIZE)
_lock = threading.Lock()
_compiler = ThreadPoolExecutor(thread_name_prefix="jaxgd-compile")


def launch(
    fun: Callable[..., PyTree],
    *args: PyTree,
    donate: tuple[int, ...] = (),
    cpu_options: XlaOptions = (),
    meanwhile: Callable[[], object] | None = None,
    **static: Hashable,
) -> PyTree:
    """Compute `fun(*args, **static)`, compiling it unless an equal call was compiled before.

    Under an outer transformation this is a plain call.

    Args:
        fun: A module-level function of jaxgd's.
        *args: Pytrees of arrays. Any function of the caller's is among them as a `Staged`.
        donate: The places of the arguments whose buffers may be reused.
        cpu_options: XLA's options, which apply only on a CPU.
        meanwhile: Called while XLA compiles, if it has to.
        **static: Settings that are part of the compiled program.
    """
    if precision.under_transformation():
        return fun(*args, **static)
    if meanwhile is None or jax.config.jax_disable_jit:
        return prepare(fun, *args, donate=donate, cpu_options=cpu_options, **static)()
    compiled = _compiled(fun, args, static, donate=donate, cpu_options=cpu_options, ahead=True)
    if not compiled.built.done():
        meanwhile()
    return compiled(*jax.tree.leaves(args))


def prepare(
    fun: Callable[..., PyTree],
    *args: PyTree,
    donate: tuple[int, ...] = (),
    cpu_options: XlaOptions = (),
    **static: Hashable,
) -> Callable[[], PyTree]:
    """Return the call that `launch` makes, compiled but not yet run, to time the two apart."""
    if jax.config.jax_disable_jit:
        return lambda: _as_arrays(fun(*_as_arrays(args), **static))
    compiled = _compiled(fun, args, static, donate=donate, cpu_options=cpu_options, ahead=False)
    return functools.partial(compiled, *jax.tree.leaves(args))


def compile_ahead(
    fun: Callable[..., PyTree], *args: PyTree, cpu_options: XlaOptions = (), **static: Hashable
) -> Callable[..., PyTree]:
    """Have another core compile what `launch` needs for arguments like these.

    The function returned waits for that, and then takes the leaves of such arguments.
    """
    return _compiled(fun, args, static, donate=(), cpu_options=cpu_options, ahead=True)


def run_once(fun: Callable[..., PyTree], *args: PyTree) -> PyTree:
    """Compute `fun(*args)` as one program, where `fun` may close over anything of the caller's."""
    return launch(_call, stage(fun, *args), jax.tree.leaves(args))


def cached(
    build: Callable[[tuple[PyTree, ...]], OfLeaves | None],
    fun: Callable[..., PyTree],
    args: tuple[PyTree, ...],
    static: Mapping[str, Hashable],
    settings: Hashable,
) -> OfLeaves | None:
    """Return `build(args)`, or what it gave for an equal call of `fun` with equal `settings`."""
    found = _look_up(lambda args: _finished(build(args)), fun, args, static, settings)
    return None if found.built.result() is None else found


def on_default_device(tree: PyTree) -> bool:
    """Whether no array of `tree` lies elsewhere, or on a mesh."""
    device = hardware.default_device()
    return jax.sharding.get_abstract_mesh().empty and all(
        _placement(x, device) is None and jax.typeof(x).sharding.mesh.empty
        for x in jax.tree.leaves(tree)
    )


def _execute(executable: Executable, *leaves: Array) -> PyTree:
    outputs = debugging.unchecked(lambda: executable.run(*leaves))
    return jax.tree.unflatten(executable.out_structure, outputs)


def _compiled(
    fun: Callable[..., PyTree],
    args: tuple[PyTree, ...],
    static: Mapping[str, Hashable],
    donate: tuple[int, ...],
    cpu_options: XlaOptions,
    ahead: bool,
) -> _Found:
    """The executable for a call. With `ahead`, another thread compiles it."""

    def start(args: tuple[PyTree, ...]) -> Future[OfLeaves | None]:
        compile_ = lower(fun, args, static, donate, cpu_options)

        def build() -> OfLeaves | None:
            return functools.partial(_execute, compile_())

        return _compiler.submit(build) if ahead else _finished(build())

    return _look_up(start, fun, args, static, (donate, cpu_options))


def _look_up(
    start: Callable[[tuple[PyTree, ...]], Future[OfLeaves | None]],
    fun: Callable[..., PyTree],
    args: tuple[PyTree, ...],
    static: Mapping[str, Hashable],
    settings: Hashable,
) -> _Found:
    """What the cache has for a call, or else `start(args)`. A build that failed starts again."""
    nodes, structure = jax.tree.flatten(args, is_leaf=lambda x: isinstance(x, Staged))
    fingerprints = tuple(x.program.fingerprint if isinstance(x, Staged) else None for x in nodes)
    callbacks = tuple(f for x in nodes if isinstance(x, Staged) for f in x.program.callbacks)
    device, x64 = hardware.default_device(), precision.x64_enabled()
    key = (
        fun,
        structure,
        fingerprints,
        tuple(_type_and_placement(x, device, x64) for x in jax.tree.leaves(nodes)),
        tuple(static.items()),
        (settings, device, hardware.of(device), x64, _ambient_settings()),
        debugging.active_checks() if any(fingerprints) else None,
        threading.get_ident() if callbacks else None,  # a switchboard serves one run at a time
    )
    this = call.current()
    with _lock:
        if (entry := _executables.get(key)) is None:
            entry = _add_entry(key, sum(x.embedded_bytes for x in fingerprints if x is not None))
        else:
            _executables.move_to_end(key)
        if this is not None:
            entry.last_user = weakref.ref(this)
    with entry.building:
        if entry.built is None or (entry.built.done() and entry.built.exception()):
            entry.board = board = Switchboard()
            own = [x.with_stand_ins(board) if isinstance(x, Staged) else x for x in nodes]
            entry.built = start(jax.tree.unflatten(structure, own) if callbacks else args)
        return _Found(entry.built, entry.board, callbacks)


def _add_entry(key: Hashable, embedded_bytes: int) -> _Entry:
    """Make room for a new entry, and add it. The caller holds the lock."""
    if len(_executables) >= CACHE_SIZE:
        _executables.popitem(last=False)
    entry = _Entry(embedded_bytes, is_recurring=hash(key) in _hashes_of_dropped)
    if embedded_bytes:
        # A call in progress keeps its entries, whatever they embed, or it would compile for every
        # chunk. And a caller who goes back and forth between large programs is given more room.
        idle = {k: x for k, x in _executables.items() if x.embedded_bytes and not x.is_in_use}
        _drop_beyond(MAX_EMBEDDED_BYTES, {k: x for k, x in idle.items() if not x.is_recurring})
        if recurring := {k: x for k, x in idle.items() if x.is_recurring}:
            _drop_beyond(_SHARE_OF_MEMORY_IF_RECURRING * memory.host_bytes(), recurring)
    _executables[key] = entry
    return entry


def _drop_beyond(limit_bytes: float, entries: dict[Hashable, _Entry]) -> None:
    """Drop the oldest of these entries from the cache, until the rest embed at most the limit."""
    total = sum(entry.embedded_bytes for entry in entries.values())
    for key, entry in entries.items():
        if total <= limit_bytes:
            return
        total -= entry.embedded_bytes
        del _executables[key]
        _hashes_of_dropped.append(hash(key))


def _finished(built: OfLeaves | None) -> Future[OfLeaves | None]:
    future: Future[OfLeaves | None] = Future()
    future.set_result(built)
    return future


def _call(staged: Staged, leaves: list[jax.Array]) -> PyTree:
    return staged(leaves)


def _as_arrays(tree: PyTree) -> PyTree:
    return jax.tree.map(jnp.asarray, tree)


def _type_and_placement(x: Shaped, default_device: jax.Device, x64: bool) -> Hashable:
    if type(x) is np.ndarray or isinstance(x, np.generic):
        return _type_on_host(x.shape, x.dtype, x64), None
    return jax.typeof(x), _placement(x, default_device)


@functools.lru_cache(1024)
def _type_on_host(shape: tuple[int, ...], dtype: np.dtype, x64: bool) -> Hashable:
    """`jax.typeof` of such an array. A hosted run passes dozens at each launch."""
    return jax.typeof(np.broadcast_to(np.zeros((), dtype), shape))


def _placement(x: Shaped, default_device: jax.Device) -> jax.sharding.Sharding | None:
    """The sharding of an array, or `None` if it is on the host or on the default device."""
    sharding = getattr(x, "sharding", None)
    return None if sharding is None or sharding.device_set == {default_device} else sharding


def _ambient_settings() -> Hashable:
    """The switches of JAX's that change what jaxgd's own code computes."""
    return jax.default_matmul_precision.value, jax.threefry_partitionable.value
