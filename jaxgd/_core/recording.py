"""Which steps of a run go into its history."""

from jaxgd._core.checks import fits_in_memory
from jaxgd._core.trees import PyTree, total_bytes

MAX_RECORDS = 10_000
_SCALARS_BYTES = 32  # of a record: its step, value and gradient norm


def default_stride(steps: int) -> int:
    """The smallest power of two that leaves at most `MAX_RECORDS` records after the start.

    A power of two, so that the records of a longer run are among those of a shorter one.
    """
    return 1 << max(0, (steps - 1) // MAX_RECORDS).bit_length()


def check_history_fits(steps: int, record_every: int | None, params: PyTree) -> None:
    """Refuse a history too large for the memory. `params` is `None` unless they are recorded."""
    records = 1 + (steps // record_every if record_every else min(steps, MAX_RECORDS))
    what = f"a history of {records:,} records"
    if params is not None:
        what += " with record_params"
    fits_in_memory(
        what,
        records * (_SCALARS_BYTES + total_bytes(params)),
        "raise record_every, or take fewer steps",
    )
