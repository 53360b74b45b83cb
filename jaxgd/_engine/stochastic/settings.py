"""The options of a stochastic run, after they have been checked."""

import dataclasses
from collections.abc import Callable
from typing import Any


@dataclasses.dataclass(frozen=True)
class Settings:
    """Arrays always have a budget in `steps`. A stream may have `epochs` instead."""

    steps: int
    epochs: int | None
    last_batch: str  # as in `Order`
    validate_every: int | None
    patience: int | None
    checkpoint_every: int | None
    resume: str
    record_every: int | None
    record_params: bool
    progress: bool | None
    log: Callable[..., Any] | None
    callback: Callable[..., Any] | None
