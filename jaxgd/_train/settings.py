"""The options of a stochastic run, after they have been checked."""

import dataclasses
from collections.abc import Callable

from jaxgd._core.result import Result


@dataclasses.dataclass(frozen=True)
class Settings:
    """How long a run is, and what it does on the way. The fields are arguments of `train`.

    Arrays always have a budget in `steps`. A stream may have `epochs` instead.
    """

    steps: int
    epochs: int | None = None
    last_batch: str = "keep"  # as in `Order`
    validate_every: int | None = None
    patience: int | None = None
    checkpoint_every: int | None = None
    resume: str = "same"
    record_every: int | None = None
    record_params: bool = False
    progress: bool | None = None
    log: Callable[[int, dict[str, float]], object] | None = None
    callback: Callable[[Result], object] | None = None
