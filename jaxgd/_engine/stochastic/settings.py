"""The options of a stochastic run, after they have been checked."""

import dataclasses
from collections.abc import Callable
from typing import Any


@dataclasses.dataclass(frozen=True)
class Settings:
    """Arrays always have a budget in `steps`. A stream may have `epochs` instead."""

    steps: int
    epochs: int | None
    evens_out: bool  # an epoch's last two batches, if the last would be tiny
    validate_every: int | None
    patience: int | None
    checkpoint_every: int | None
    resume: str
    record_every: int | None
    record_params: bool
    progress: bool | None
    callback: Callable[..., Any] | None
