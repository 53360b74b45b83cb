"""The options of a stochastic run, after they have been checked."""

import dataclasses
from collections.abc import Callable
from typing import Any


@dataclasses.dataclass(frozen=True)
class Settings:
    """Arrays always have a budget in `steps`. A stream may have `epochs` instead."""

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
    log: Callable[..., Any] | None = None
    callback: Callable[..., Any] | None = None
