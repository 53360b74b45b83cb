"""Open the data that `train` was given, and count its budget in steps where that is known."""

import dataclasses
from collections.abc import Callable
from typing import Any

from jaxgd._core import checks
from jaxgd._core.tracers import outside_transformations
from jaxgd._core.trees import total_bytes
from jaxgd._train.checkpoint.files import Checkpoint
from jaxgd._train.data.arrays import ArraySource
from jaxgd._train.data.order import Order
from jaxgd._train.data.resident import Use
from jaxgd._train.data.stream import StreamOptions, StreamSource
from jaxgd._train.data.table import Table, is_stream, no_data, table_of
from jaxgd._train.devices.placement import Placement
from jaxgd._train.settings import Settings

DEFAULT_BATCH_SIZE = 32


@dataclasses.dataclass(frozen=True)
class Inputs:
    data: Any
    given_batch_size: int | None
    sampling: str
    seed_words: Any
    allow_nan: bool
    validation: Any
    validation_loss: Callable[..., Any] | None

    @property
    def batch_size(self) -> int:
        return self.given_batch_size or DEFAULT_BATCH_SIZE

    def open_data(
        self,
        settings: Settings,
        placement: Placement,
        params_bytes: int,
        is_saved: bool,
        saved: Checkpoint | None,
    ) -> tuple[ArraySource | StreamSource, Settings]:
        if saved and "drop" not in (settings.last_batch, begun := saved.description["last_batch"]):
            settings = dataclasses.replace(settings, last_batch=begun)  # a run keeps its batches
        if is_stream(self.data):
            reading = StreamOptions(settings.epochs, settings.last_batch, is_saved)
            if saved and saved.loaders:
                reading = _resumed(reading, saved, placement, settings.resume)
            return self._open_stream(settings, placement, reading), settings
        table, order, settings = self._arrays(settings)
        batch_bytes = total_bytes(table.batch_shapes(order.size))
        checks.fits_in_memory("batch_size", batch_bytes, "lower batch_size")
        use = Use(settings.steps >= 2 * order.epoch_steps, params_bytes)
        return ArraySource(table, order, self.seed_words, placement, self.allow_nan, use), settings

    def open_validation(self, placement: Placement) -> ArraySource | StreamSource:
        if is_stream(self.validation):
            _must_repeat("validation", self.validation)
            return StreamSource(
                self.validation, "validation", placement, self.allow_nan, StreamOptions()
            )
        table = table_of(self.validation, "validation", self.batch_size)
        order, use = Order(table.rows, self.batch_size, "sequential"), Use(reread=True)
        source = ArraySource(table, order, self.seed_words, placement, self.allow_nan, use)
        source.prepare()
        return source

    def open_traced(self, settings: Settings) -> tuple[Table, Order, Settings]:
        checks.host_only(**{"an iterable as data": is_stream(self.data)})
        table, order, settings = self._arrays(settings)
        return self._on_device(table), order, settings

    def traced_validation(self) -> Table | None:
        if self.validation is None:
            return None
        checks.host_only(**{"an iterable as validation": is_stream(self.validation)})
        return self._on_device(table_of(self.validation, "validation", self.batch_size))

    def _on_device(self, table: Table) -> Table:
        with outside_transformations():
            table.check_values(self.allow_nan)
        return table.on_device()

    def _arrays(self, settings: Settings) -> tuple[Table, Order, Settings]:
        if self.data is None:
            if settings.patience and not settings.validate_every:
                raise ValueError("patience needs validate_every, since data=None has no epochs")
            table = no_data()
            order = Order(table.rows, 1, "sequential")
        else:
            table = table_of(self.data, "data", self.batch_size)
            order = Order(
                table.rows, self.batch_size, self.sampling, table.row_numbers, settings.last_batch
            )
            if settings.last_batch == "drop" and order.size < self.batch_size:
                raise ValueError(
                    f"drop_last leaves no batch: data has {table.rows:,} rows, "
                    f"fewer than batch_size={self.batch_size:,}"
                )
        steps = settings.epochs * order.epoch_steps if settings.epochs else settings.steps
        if self.validation is not None and settings.validate_every is None:
            settings = dataclasses.replace(settings, validate_every=order.epoch_steps)
        return table, order, dataclasses.replace(settings, steps=steps, epochs=None)

    def _open_stream(
        self, settings: Settings, placement: Placement, reading: StreamOptions
    ) -> StreamSource:
        if self.sampling not in ("shuffle", "sequential"):
            raise ValueError(f"sampling={self.sampling!r} needs arrays, but data is an iterable")
        if (settings.epochs or 1) > 1:
            _must_repeat(f"data, for epochs={settings.epochs},", self.data)
        if settings.patience and not settings.validate_every:
            _must_repeat("data, for patience without validate_every,", self.data)
        return StreamSource(self.data, "data", placement, self.allow_nan, reading)


def _resumed(
    reading: StreamOptions, saved: Checkpoint, placement: Placement, resume: str
) -> StreamOptions:
    """From this process's saved loader state."""
    description, loaders, lockstep = saved.description, saved.loaders, placement.lockstep
    loader = loaders[lockstep.rank % len(loaders)]
    if len(loaders) != lockstep.size and any(x != loader for x in loaders):
        if resume != "force":
            raise ValueError(
                f"the checkpoint holds different loader states for {len(loaders)} processes, and "
                f'this run has {lockstep.size}. Pass resume="force" to go on with the loaders as '
                "they are given."
            )
        loader = []
    is_at_end = description["step"] == description["epoch_start"]
    passes, shapes = description["epoch"] - is_at_end, description["first_batch"]
    return dataclasses.replace(reading, loader=loader, passes=passes, shapes=shapes)


def _must_repeat(name: str, batches: Any) -> None:
    if hasattr(batches, "__next__"):
        raise ValueError(
            f"{name} is read more than once, but an iterator or a generator can be read only once. "
            "Pass arrays, or an object whose __iter__ starts again."
        )
