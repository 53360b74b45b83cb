"""What differs between a CPU and an accelerator."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import jaxprs_in_params


@dataclasses.dataclass(frozen=True)
class Hardware:
    """How a kind of device is best fed and looped.

    Attributes:
        is_host: Whether it computes in the host's memory, so that an array needs no transfer.
        block_bytes: The least and the most data in a block of minibatches.
        indexed_rows: The row numbers in a block, where the device holds the data.
        steps_in_group: Brief steps run in groups of this many, since an accelerator asks the host
            before each turn of a loop whose length is not a constant.
        operation_seconds, number_seconds: The rough cost of an operation, and of each number that
            it makes.
        brief_seconds: A longer step hides the cost of its loop, and compiles slowly.
        mapped_bytes: The arrays of a study's runs that are mapped at once, as if each were kept.
            On a CPU more is no faster, and would make the progress bar and Ctrl-C wait.
    """

    is_host: bool
    block_bytes: tuple[int, int]
    indexed_rows: int
    steps_in_group: int
    operation_seconds: float
    number_seconds: float
    brief_seconds: float
    mapped_bytes: int

    def is_brief(self, jaxpr: Any) -> bool:
        return self._seconds(jaxpr) < self.brief_seconds

    def loop_in_groups(
        self, condition: Callable[[Any], Any], body: Callable[[Any], Any], carry: Any
    ) -> Any:
        """`lax.while_loop`, for a body that does no harm once `condition` has failed."""
        group = functools.partial(lax.fori_loop, 0, self.steps_in_group, lambda _, x: body(x))
        return lax.while_loop(condition, group, carry)

    def _seconds(self, jaxpr: Any) -> float:
        total = 0.0
        for equation in jaxpr.eqns:
            numbers = sum(getattr(x.aval, "size", 0) for x in equation.outvars)
            nested = sum(map(self._seconds, jaxprs_in_params(equation.params)))
            own = self.operation_seconds + numbers * self.number_seconds
            total += nested * equation.params.get("length", 1) or own
        return total


CPU = Hardware(True, (2**22, 2**24), 2**18, 1, 2e-7, 5e-10, 1e-3, 2**28)
ACCELERATOR = Hardware(False, (2**25, 2**25), 2**23, 16, 1e-6, 1e-12, 3e-4, 2**32)


def default_device() -> Any:
    chosen = jax.default_device.value
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def of(device: Any) -> Hardware:
    return CPU if device.platform == "cpu" else ACCELERATOR


def computing_on(tree: Any) -> Hardware:
    """Where a computation on these arrays runs."""
    devices = (d for x in jax.tree.leaves(tree) if isinstance(x, jax.Array) for d in x.devices())
    return of(next(devices, None) or default_device())


def on_cpu(tree: Any = ()) -> bool:
    return computing_on(tree).is_host


def while_loop(condition: Callable[[Any], Any], body: Callable[[Any], Any], carry: Any) -> Any:
    """`lax.while_loop` for a brief body. Turns past the end of a group are computed and dropped."""

    def turn(old: Any) -> Any:
        return jax.tree.map(functools.partial(jnp.where, condition(old)), body(old), old)

    if (hardware := of(default_device())).steps_in_group == 1:
        return lax.while_loop(condition, body, carry)
    return hardware.loop_in_groups(condition, turn, carry)
