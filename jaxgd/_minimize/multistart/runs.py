"""Run one prepared solver from each start, in turns."""

from collections.abc import Iterator

import numpy as np

from jaxgd._core.driver import Driver
from jaxgd._core.result import History, Result
from jaxgd._core.status import Cause
from jaxgd._core.trees import PyTree
from jaxgd._jax import callback_errors
from jaxgd._minimize.batch_call import Options, Prepared
from jaxgd._minimize.eager import EagerRun
from jaxgd._minimize.multistart.whole_runs import WholeRuns, suits_whole_runs

FIRST_TURN = 100  # steps. Each further turn goes four times as far.


class _Pace(Driver):
    """Paces the chunks of every run, and passes on the Ctrl-C that the search's driver has seen."""

    def __init__(self, search: Driver) -> None:
        self._search = search
        super().__init__(None, progress=False)

    @property
    def interrupted(self) -> bool:
        return self._search.interrupted

    @interrupted.setter
    def interrupted(self, value: bool) -> None:
        self._search.interrupted |= value


class Runs:
    """The runs of a search. One that is slow waits for its next turn while the others finish.

    Attributes:
        last_error: The message of the last error that the objective has raised, or "".
    """

    def __init__(self, prepared: Prepared, options: Options, driver: Driver) -> None:
        self._prepared, self._driver, self._pace = prepared, driver, _Pace(driver)
        self._whole = WholeRuns(prepared, options) if suits_whole_runs(prepared, options) else None
        self.last_error = ""

    def finishing(self, starts: list[PyTree]) -> Iterator[tuple[int, Result]]:
        """The index of each start and its result, as they finish. It ends early after Ctrl-C."""
        waiting: dict[int, EagerRun | None] = dict.fromkeys(range(len(starts)))
        if self._whole is not None:
            for index, start in enumerate(starts):
                if self._driver.interrupted:
                    return
                if (result := self._whole(start)) is not None:
                    del waiting[index]
                    yield index, result
        pause_at = FIRST_TURN
        while waiting:
            for index in list(waiting):
                if self._driver.interrupted:
                    return
                outcome = self._take_turn(starts[index], waiting.pop(index), pause_at)
                if isinstance(outcome, EagerRun):
                    waiting[index] = outcome
                elif outcome.cause != Cause.CTRL_C:
                    yield index, outcome
            pause_at *= 4

    def _take_turn(self, start: PyTree, run: EagerRun | None, pause_at: int) -> Result | EagerRun:
        try:
            run = run or self._prepared.run_from(start)
            result = run.resume(self._pace, pause_at)
        except Exception as error:
            if not callback_errors.is_callback_error(error):
                raise
            self.last_error = callback_errors.original_message(error)
            return getattr(error, "result", None) or self._never_started(start)
        self.last_error = run.host.last_message or self.last_error
        return run if result is None else result

    def _never_started(self, start: PyTree) -> Result:
        """The result of a start at which the objective raises."""
        dtype = self._prepared.solver.method.problem.objective.out_shape[0].dtype
        nan, zero = np.full(1, np.nan, dtype), np.zeros(1, np.int32)
        history = History(step=zero, value=nan, grad_norm=nan, evaluations=zero + 1)
        result = Result(
            params=start,
            value=nan[0],
            steps=zero[0],
            evaluations=zero[0] + 1,
            grad_norm=nan[0],
            cause=np.int32(Cause.BAD_START),
            history=history,
            rule_state=None,
        )
        return self._prepared.export(result, history)
