"""Open the data that `train` was given, and count its budget in steps where that is known."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

from jaxgd._core import checks
from jaxgd._core.tracers import outside_transformations
from jaxgd._core.trees import PyTree, total_bytes
from jaxgd._train.checkpoint.files import Checkpoint
from jaxgd._train.checkpoint.streams import saved_stream
from jaxgd._train.data.arrays import ArraySource
from jaxgd._train.data.loader import ROWS_ADVICE, Loader, LoaderOptions
from jaxgd._train.data.order import Order
from jaxgd._train.data.permutation import Words
from jaxgd._train.data.resident import Use
from jaxgd._train.data.row_source import RowSource, outline
from jaxgd._train.data.rows import RowReader, Rows
from jaxgd._train.data.scope import CallersScope, IsolatedScope, Scope
from jaxgd._train.data.source import Source
from jaxgd._train.data.stream import StreamSource
from jaxgd._train.data.table import Table, is_stream, no_data, table_of
from jaxgd._train.devices.placement import Placement
from jaxgd._train.settings import Settings
from jaxgd._train.validation_function import is_function

DEFAULT_BATCH_SIZE = 32


@dataclasses.dataclass(frozen=True)
class Inputs:
    """`train`'s arguments about its data. Make it where the caller's mesh is still set."""

    data: PyTree  # or `Rows`, or an iterable of batches
    given_batch_size: int | None
    sampling: str
    seed_words: Words
    allow_nan: bool
    validation: PyTree  # likewise, or a function
    validation_loss: Callable[..., Any] | None
    _scope: CallersScope = dataclasses.field(default_factory=CallersScope)

    @property
    def batch_size(self) -> int:
        return self.given_batch_size or DEFAULT_BATCH_SIZE

    @functools.cached_property
    def _validation_scope(self) -> IsolatedScope:
        return IsolatedScope(self._scope, self.validation)

    def open_data(
        self,
        settings: Settings,
        placement: Placement,
        params_bytes: int,
        bytes_to_come: Callable[[Settings], int],
        is_saved: bool,
        saved: Checkpoint | None,
    ) -> tuple[Source, Settings]:
        """The training data's source, and the settings with what it decides filled in."""
        if saved and "drop" not in (settings.last_batch, begun := saved.description["last_batch"]):
            settings = dataclasses.replace(settings, last_batch=begun)  # a run keeps its batches
        if _runs_code(self.validation):
            self._validation_scope.start_here()
        if is_stream(self.data):
            return self._open_stream(settings, placement, is_saved, saved), settings
        if isinstance(self.data, Rows):
            reader = self._scope.call(RowReader, self.data.dataset, "data")
            order, settings = self._ordered(outline(reader), settings)
            return self._row_source(reader, order, placement, self._scope), settings
        table = self._table()
        order, settings = self._ordered(table, settings)
        rereads = settings.steps >= 2 * order.epoch_steps
        use = Use(rereads, params_bytes, functools.partial(bytes_to_come, settings))
        return ArraySource(table, order, self.seed_words, placement, self.allow_nan, use), settings

    def open_validation(self, placement: Placement, bytes_to_come: Callable[[], int]) -> Source:
        """The validation data's source. Call it after `open_data`, before any batch is used."""
        source: Source
        if not _runs_code(self.validation):
            table = table_of(self.validation, "validation", self.batch_size)
            order = Order(table.rows, self.batch_size, "sequential")
            use = Use(reread=True, bytes_to_come=bytes_to_come)
            source = ArraySource(table, order, self.seed_words, placement, self.allow_nan, use)
            source.prepare()
            return source
        scope = self._validation_scope
        if isinstance(self.validation, Rows):
            reader = scope.call(RowReader, self.validation.dataset, "validation")
            order = Order(reader.length, self.batch_size, "sequential")
            source = self._row_source(reader, order, placement, scope)
        else:
            _must_repeat("validation", self.validation)
            options = LoaderOptions(self.allow_nan)
            loader = Loader(self.validation, "validation", scope, placement, options)
            source = StreamSource(loader, placement)
            if self.data is None:
                self._check_batch_size(loader, source)
        scope.end_if_unused()
        return source

    def function_scope(self) -> Scope:
        """Where a validation function runs. Its random draws must not race with a loader's."""
        return IsolatedScope(self._scope) if _runs_code(self.data) else self._scope

    def batches_in_pass(self, drops_last: bool) -> int:
        """The length of an iterable of batches, for a rule that needs the run's."""
        remedy = "Give steps in place of epochs"
        try:
            length = len(self.data)
        except TypeError:
            raise ValueError(
                f"rule needs the run's length, but data is an iterable with no len. {remedy}."
            ) from None
        if drops_last and not getattr(self.data, "drop_last", False):
            raise ValueError(
                "rule needs the run's length, but len(data) may count a batch that drop_last "
                f"leaves out. {remedy}, or let the loader drop that batch."
            )
        return length

    def open_traced(self, settings: Settings) -> tuple[Table, Order, Settings]:
        """Under a transformation, the training data on the device, with its order."""
        _must_be_arrays("data", self.data)
        table = self._table()
        order, settings = self._ordered(table, settings)
        return self._on_device(table), order, settings

    def traced_validation(self) -> Table | None:
        """Under a transformation, the validation data on the device."""
        if self.validation is None:
            return None
        checks.host_only(**{"a function as validation": is_function(self.validation)})
        _must_be_arrays("validation", self.validation)
        return self._on_device(table_of(self.validation, "validation", self.batch_size))

    def _on_device(self, table: Table) -> Table:
        with outside_transformations():
            table.check_values(self.allow_nan)
        return table.on_device()

    def _table(self) -> Table:
        return no_data() if self.data is None else table_of(self.data, "data", self.batch_size)

    def _ordered(self, table: Table, settings: Settings) -> tuple[Order, Settings]:
        """The order of a table's rows, and the settings with their epochs counted in steps."""
        if self.data is None:
            if settings.patience and not settings.validate_every:
                raise ValueError("patience needs validate_every, since data=None has no epochs")
            order = Order(table.rows, 1, "sequential")
        else:
            order = Order(
                table.rows, self.batch_size, self.sampling, table.row_numbers, settings.last_batch
            )
            if settings.last_batch == "drop" and order.size < self.batch_size:
                raise ValueError(
                    f"drop_last leaves no batch: data has {table.rows:,} rows, "
                    f"fewer than batch_size={self.batch_size:,}"
                )
        batch_bytes = total_bytes(table.batch_shapes(order.size))
        checks.fits_in_memory("batch_size", batch_bytes, "lower batch_size")
        steps = settings.epochs * order.epoch_steps if settings.epochs else settings.steps
        if self.validation is not None and settings.validate_every is None:
            settings = dataclasses.replace(settings, validate_every=order.epoch_steps)
        return order, dataclasses.replace(settings, steps=steps, epochs=None)

    def _row_source(
        self, reader: RowReader, order: Order, placement: Placement, scope: Scope
    ) -> RowSource:
        return RowSource(
            reader,
            order,
            self.seed_words,
            placement,
            allow_nan=self.allow_nan,
            scope=scope,
            aside=IsolatedScope(self._scope),
        )

    def _open_stream(
        self, settings: Settings, placement: Placement, is_saved: bool, saved: Checkpoint | None
    ) -> StreamSource:
        if self.sampling not in ("shuffle", "sequential"):
            raise ValueError(
                f"sampling={self.sampling!r} needs arrays or jaxgd.rows, but data is an iterable"
            )
        if (settings.epochs or 1) > 1:
            _must_repeat(f"data, for epochs={settings.epochs},", self.data)
        if settings.patience and not settings.validate_every:
            _must_repeat("data, for patience without validate_every,", self.data)
        repeats, is_forced = not isinstance(self.data, Iterator), settings.resume == "force"
        stream = saved_stream(saved, placement.lockstep, repeats, is_forced) if saved else None
        is_from_0_2 = stream is not None and stream.position.is_from_0_2
        options = LoaderOptions(
            allow_nan=self.allow_nan,
            last_batch=settings.last_batch,
            full_rows=stream.first_batch[0][0] if stream and stream.first_batch else 0,
            sets_epoch=not is_from_0_2,
            keeps_state=is_saved and (stream is None or stream.position.bookmark is not None),
        )
        loader = Loader(self.data, "data", self._scope, placement, options)
        source = StreamSource(
            loader, placement, epochs=settings.epochs, is_saved=is_saved, saved=stream
        )
        if is_from_0_2 and _runs_code(self.validation):
            self._validation_scope.start_here()  # where that release summed the validation data
        has_batches_to_cut = not (
            self.validation is None or is_stream(self.validation) or is_function(self.validation)
        )
        if not (saved or has_batches_to_cut):
            self._check_batch_size(loader, source)
        return source

    def _check_batch_size(self, loader: Loader, source: Source) -> None:
        """Refuse a `batch_size` that has no effect, unless it describes the loader's batches."""
        rows, declared = (
            source.batch_shapes[0].shape[0],
            getattr(loader.batches, "batch_size", None),
        )
        is_short_pass = declared == self.given_batch_size and rows < self.batch_size
        if self.given_batch_size not in (None, rows) and not is_short_pass:
            raise ValueError(
                f"batch_size={self.batch_size:,} has no effect, since {loader.name} is an iterable "
                f"of ready batches, and its first has {rows:,} rows. {ROWS_ADVICE} Otherwise leave "
                "batch_size out."
            )


def _runs_code(data: object) -> bool:
    """Whether reading `data` calls the caller's code."""
    return isinstance(data, Rows) or is_stream(data)


def _must_be_arrays(name: str, data: object) -> None:
    checks.host_only(**{f"an iterable as {name}": is_stream(data)})
    checks.host_only(**{f"jaxgd.rows as {name}": isinstance(data, Rows)})


def _must_repeat(name: str, batches: object) -> None:
    if isinstance(batches, Iterator):
        raise ValueError(
            f"{name} is read more than once, but an iterator or a generator can be read only once. "
            "Pass arrays, or an object whose __iter__ starts again."
        )
