"""Open the data that `train` was given, and count its budget in steps where that is known."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax

from jaxgd._core import checks
from jaxgd._data.arrays import ArraySource, in_order
from jaxgd._data.evened import EvenedOut
from jaxgd._data.order import Order
from jaxgd._data.placement import Placement
from jaxgd._data.resident import Use
from jaxgd._data.stream import StreamSource
from jaxgd._data.table import Table, is_stream, table_of
from jaxgd._engine.stochastic.settings import Settings


@dataclasses.dataclass(frozen=True)
class Inputs:
    data: Any
    batch_size: int
    sampling: str
    allow_nan: bool
    validation: Any
    validation_loss: Callable[..., Any] | None

    def open_data(
        self, settings: Settings, seed_words: Any, placement: Placement, params_bytes: int
    ) -> tuple[ArraySource | StreamSource, Settings]:
        if is_stream(self.data):
            return self._open_stream(settings, placement), settings
        table, order, settings = self._arrays(settings)
        if self.validation is not None and settings.validate_every is None:
            settings = dataclasses.replace(settings, validate_every=order.epoch_steps)
        checks.fits_in_memory("batch_size", order.size * table.row_bytes, "lower batch_size")
        use = Use(settings.steps >= 2 * order.epoch_steps, params_bytes)
        return ArraySource(table, order, seed_words, placement, self.allow_nan, use), settings

    def open_traced(self, settings: Settings) -> tuple[Table, Order, Settings]:
        checks.host_only(**{"an iterable as data": is_stream(self.data)})
        table, order, settings = self._arrays(settings)
        with jax.core.eval_context():
            table.check_values(self.allow_nan)
        return table.on_device(), order, settings

    def open_validation(self, placement: Placement) -> ArraySource | StreamSource:
        if is_stream(self.validation):
            _must_repeat("validation", self.validation)
            return StreamSource(self.validation, "validation", None, placement, self.allow_nan)
        table = table_of(self.validation, "validation")
        return in_order(table, self.batch_size, placement, self.allow_nan)

    def _arrays(self, settings: Settings) -> tuple[Table, Order, Settings]:
        table = table_of(self.data, "data")
        order = Order(
            table.rows, self.batch_size, self.sampling, table.row_numbers, settings.evens_out
        )
        steps = settings.epochs * order.epoch_steps if settings.epochs else settings.steps
        return table, order, dataclasses.replace(settings, steps=steps, epochs=None)

    def _open_stream(self, settings: Settings, placement: Placement) -> StreamSource:
        if self.sampling not in ("shuffle", "sequential"):
            raise ValueError(f"sampling={self.sampling!r} needs arrays, but data is an iterable")
        if (settings.epochs or 1) > 1:
            _must_repeat(f"data, for epochs={settings.epochs},", self.data)
        if settings.patience and not settings.validate_every:
            _must_repeat("data, for patience without validate_every,", self.data)
        data = self.data
        # Evening out reads ahead, which would take from an iterator a batch that it never uses.
        if settings.evens_out and not isinstance(data, Iterator):
            data = EvenedOut(data, "data")
        return StreamSource(data, "data", settings.epochs, placement, self.allow_nan)


def _must_repeat(name: str, batches: Any) -> None:
    if hasattr(batches, "__next__"):
        raise ValueError(
            f"{name} is read more than once, but an iterator or a generator can be read only once. "
            "Pass arrays, or an object whose __iter__ starts again."
        )
