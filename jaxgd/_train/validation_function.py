"""`validation` as a Python function of the parameters."""

import inspect
import json
import numbers
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._core import checks
from jaxgd._core.trees import PyTree, is_key
from jaxgd._train.data.scope import Scope
from jaxgd._train.data.table import is_stream
from jaxgd._train.devices.lockstep import VOTE_NUMBERS, Lockstep
from jaxgd._train.scoring import Score
from jaxgd._train.state import Point
from jaxgd._train.stepper import Stepper

_EXPECTED = "a real number, or (value, metrics) with a dict of real numbers by name"


def is_function(validation: object) -> bool:
    """Whether `validation` is to be called, and not read. A loader may be callable too."""
    return callable(validation) and not is_stream(validation)


def check_function(function: Callable[..., object], has_state: bool) -> None:
    """Refuse a function that cannot be called with what it will get."""
    try:
        signature = inspect.signature(function)
    except ValueError:  # some built-in functions have none
        return
    try:
        signature.bind("params", **({"state": None} if has_state else {}))
    except TypeError as error:
        call = "validation(params, state=state)" if has_state else "validation(params)"
        raise TypeError(
            f"validation must be held-out data, or be callable as {call}: {error}. A function "
            "of a batch goes in validation_loss."
        ) from None


class FunctionValidator:
    """Scores a point by calling the caller's function, in every process.

    Attributes:
        has_raised: Whether the function has raised an error, which leaves the run's state intact.
    """

    def __init__(self, stepper: Stepper, function: Callable[..., object], scope: Scope) -> None:
        self._stepper, self._function, self._scope = stepper, function, scope
        self.has_raised = False

    def __call__(self, point: Point[jax.Array], interrupted: Callable[[], bool]) -> Score | None:
        """The function's score, or `None` if the run is interrupted first."""
        lockstep = self._stepper.placement.lockstep
        is_alone = lockstep.size == 1
        if is_alone and interrupted():
            return None
        lockstep.vote(tag="a call of validation")
        try:
            returned = self._scope.call(self._call, *self._as_callers(point))
            score = _checked(returned)  # this waits for the device, and so may raise its error
        except KeyboardInterrupt:
            if is_alone and interrupted():  # a second Ctrl-C ends only the function
                return None
            raise
        except Exception:
            self.has_raised = True
            raise
        return score if is_alone else _of_first_process(score, lockstep)

    def _call(self, params: PyTree, state: PyTree) -> object:
        if self._stepper.step.loss.has_state:
            return self._function(params, state=state)
        return self._function(params)

    def _as_callers(self, point: Point[jax.Array]) -> tuple[PyTree, PyTree]:
        """The parameters and the model state as a result has them, in buffers of their own.

        The function may keep or donate them, while the next steps reuse the run's.
        """
        stepper, layout = self._stepper, self._stepper.step.loss.layout

        def own(x: jax.Array) -> jax.Array:
            is_copied_anyway = layout.returns_numpy and not is_key(x)
            return x if is_copied_anyway else jnp.copy(x)

        copied = jax.tree.map(own, point)
        placed = jax.tree.map(stepper.placement.export, copied, stepper.shardings.iterate)
        params, state = stepper.trees_of(layout.export(placed))
        return layout.merge(params), state


def _checked(returned: object) -> Score:
    """What the function returned, as floats."""
    if not isinstance(returned, tuple):
        return Score(_number("the value", returned), {})
    value, metrics = checks.pair("validation", returned, _EXPECTED)
    if not isinstance(metrics, Mapping) or not all(isinstance(name, str) for name in metrics):
        raise TypeError(f"validation must return {_EXPECTED}, got {metrics!r:.80} as the metrics")
    floats = {name: _number(repr(name), x) for name, x in metrics.items()}
    return Score(_number("the value", value), floats)


def _number(name: str, given: object) -> float:
    """A Python number, or a scalar of NumPy, JAX or PyTorch, as a float."""
    shape, item = getattr(given, "shape", None), getattr(given, "item", None)
    number = item() if item is not None and shape == () else given
    if not isinstance(number, numbers.Real):
        got = f"an array of shape {tuple(shape)}" if shape else f"{given!r:.80}"
        raise TypeError(f"validation must return {_EXPECTED}, but {name} is {got}")
    return float(number)


def _of_first_process(score: Score, lockstep: Lockstep) -> Score:
    """The score of rank 0, since all processes must keep the same best point and stop together."""
    text, tag = json.dumps(score).encode(), "the score of validation"
    length, ballot_bytes = int(lockstep.vote(len(text), tag=tag)[0, 0]), 4 * VOTE_NUMBERS
    padded = text[:length].ljust(-(-length // ballot_bytes) * ballot_bytes)
    ballots = np.frombuffer(padded, np.int32).reshape(-1, VOTE_NUMBERS)
    return Score(*json.loads(b"".join(lockstep.vote(*x, tag=tag)[0].tobytes() for x in ballots)))
