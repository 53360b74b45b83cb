"""What differs between a CPU and an accelerator."""

import dataclasses
import functools
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax

Carry = TypeVar("Carry")

_UNREPORTED_BYTES = 2**32  # the memory of a device that keeps no statistics


@dataclasses.dataclass(frozen=True, kw_only=True)
class Hardware:
    """How a kind of device is best fed and looped.

    Attributes:
        is_host: Whether it computes in the host's memory, so that an array needs no transfer.
        block_bytes: The least and the most data in a block of minibatches.
        indexed_rows: The row numbers in a block, where the device holds the data.
        steps_in_group: Cheap steps run in groups of this many, since an accelerator asks the host
            before each turn of a loop whose length is not a constant.
        cheap_step_seconds: The time under which a step is cheap. A longer one hides the cost of its
            loop, and compiles slowly.
        seconds_per_operation: The rough cost of starting any operation.
        seconds_per_element: That of writing one number of its result.
        seconds_per_flop: That of one addition or multiplication in dense linear algebra.
        mapped_bytes: The arrays of a study's runs that are mapped at once, as if each were kept.
            On a CPU more is no faster, and would make the progress bar and Ctrl-C wait.
    """

    is_host: bool
    block_bytes: tuple[int, int]
    indexed_rows: int
    steps_in_group: int
    cheap_step_seconds: float
    seconds_per_operation: float
    seconds_per_element: float
    seconds_per_flop: float
    mapped_bytes: int

    def loop_in_groups(
        self, condition: Callable[[Carry], jax.Array], body: Callable[[Carry], Carry], carry: Carry
    ) -> Carry:
        """`lax.while_loop`, testing `condition` only once in `steps_in_group` turns.

        `body` must do no harm once `condition` has failed.
        """

        def group(carry: Carry) -> Carry:
            return lax.fori_loop(0, self.steps_in_group, lambda _, x: body(x), carry)

        return lax.while_loop(condition, group, carry)


CPU = Hardware(
    is_host=True,
    block_bytes=(2**22, 2**24),
    indexed_rows=2**18,
    steps_in_group=1,
    cheap_step_seconds=1e-3,
    seconds_per_operation=2e-7,
    seconds_per_element=5e-10,
    seconds_per_flop=1e-11,
    mapped_bytes=2**28,
)
ACCELERATOR = Hardware(
    is_host=False,
    block_bytes=(2**25, 2**25),
    indexed_rows=2**23,
    steps_in_group=16,
    cheap_step_seconds=3e-4,
    seconds_per_operation=1e-6,
    seconds_per_element=1e-12,
    seconds_per_flop=3e-14,
    mapped_bytes=2**32,
)


def default_device() -> jax.Device:
    """The device on which JAX makes a new array, under `jax.default_device` too."""
    chosen = jax.default_device.value
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def free_bytes(device: jax.Device) -> int:
    """The memory that JAX could still use on an accelerator."""
    memory = device.memory_stats() or {}
    return memory.get("bytes_limit", _UNREPORTED_BYTES) - memory.get("bytes_in_use", 0)


def of(device: jax.Device) -> Hardware:
    """The kind of a device."""
    return CPU if device.platform == "cpu" else ACCELERATOR


def computing_on(tree: object) -> Hardware:
    """The kind of device that would compute on a pytree of concrete arrays."""
    for leaf in jax.tree.leaves(tree):
        if isinstance(leaf, jax.Array):
            return of(next(iter(leaf.devices())))
    return of(default_device())


def on_cpu(tree: object = ()) -> bool:
    """Whether a CPU would compute on these arrays, or with none given, on new ones."""
    return computing_on(tree).is_host


def while_loop(
    condition: Callable[[Carry], jax.Array], body: Callable[[Carry], Carry], carry: Carry
) -> Carry:
    """`lax.while_loop` for a cheap body, whose turns an accelerator takes in groups.

    The turns of the last group that lie past the loop's end are computed and dropped.
    """
    hardware = of(default_device())
    if hardware.steps_in_group == 1:
        return lax.while_loop(condition, body, carry)

    def turn_if_unfinished(old: Carry) -> Carry:
        return jax.tree.map(functools.partial(jnp.where, condition(old)), body(old), old)

    return hardware.loop_in_groups(condition, turn_if_unfinished, carry)
