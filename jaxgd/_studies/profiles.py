"""Score rules over several problems by their performance profiles."""

import dataclasses
import functools
from collections.abc import Mapping

import numpy as np

from jaxgd._core import checks
from jaxgd._core.status import Status
from jaxgd._studies.run import COSTS
from jaxgd._studies.scores import LEVEL
from jaxgd._studies.standings import Standings

LARGEST_RATIO = 4.0  # a rule this many times as slow as the quickest earns nothing on a problem
_RESAMPLES = 2000


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Profiles:
    """The studies of several problems by name, and the scores that they give each rule."""

    studies: Mapping[str, Standings]

    @functools.cached_property
    def scores(self) -> dict[str, float]:
        """By name and best first, the area under each rule's profile, from 0 to 1."""
        return self.areas()

    def areas(self, against: str = "evaluations") -> dict[str, float]:
        """The scores when the cost is counted in "evaluations", "steps" or "seconds"."""
        areas = _areas(self._medians(against)).tolist() if self.studies else []
        by_rule = dict(zip(self._rules, areas, strict=True))
        return {name: by_rule[name] for name in sorted(by_rule, key=lambda name: -by_rule[name])}

    def costs(self, against: str = "evaluations") -> dict[str, dict[str, float]]:
        """By rule and problem, the median cost to the target over the test seeds, or infinity."""
        return self._by_name(self._medians(against))

    def ratios(self, against: str = "evaluations") -> dict[str, dict[str, float]]:
        """`costs`, each over the least of its problem. A profile is their distribution."""
        return self._by_name(_ratios(self._medians(against)))

    @property
    def intervals(self) -> dict[str, tuple[float, float]]:
        """A 95% interval for each score, from a bootstrap over the test seeds."""
        low, high = _interval(self._resampled).tolist()
        return dict(zip(self._rules, zip(low, high, strict=True), strict=True))

    @property
    def ties(self) -> list[str]:
        """The best rule, then each whose gap to it has a 95% interval that holds zero."""
        if not self.scores:
            return []
        first = self._rules.index(next(iter(self.scores)))
        least_leads, _ = _interval(self._resampled[:, [first]] - self._resampled)
        return [name for name in self.scores if least_leads[self._rules.index(name)] <= 0]

    @property
    def trials(self) -> dict[str, int]:
        """By name and best first, the most settings that each rule tried on a problem."""
        studies = self.studies.values()
        return {name: max(x.trials.get(name, 0) for x in studies) for name in self.scores}

    @property
    def is_tested(self) -> bool:
        """Whether the costs are from test seeds, wherever seeds matter.

        The seeds that chose a setting say nothing of its luck.
        """
        return all(x.tests or not x.is_random or x.best is None for x in self.studies.values())

    @property
    def failures(self) -> dict[tuple[str, str], str]:
        """By rule and problem, the cause wherever a rule raised or diverged."""
        causes = {
            (rule, problem): _failure(study, rule)
            for problem, study in self.studies.items()
            for rule in self._rules
        }
        return {pair: cause for pair, cause in causes.items() if cause}

    @functools.cached_property
    def _rules(self) -> list[str]:
        """The names of the rules, in the order of the columns of every array here."""
        studies = self.studies.values()
        return list(dict.fromkeys(name for x in studies for name in (*x.trials, *x.errors)))

    def _by_name(self, values: np.ndarray) -> dict[str, dict[str, float]]:
        """An array of problems by rules, as dicts by rule and then by problem."""
        rows = (dict(zip(self.studies, row, strict=True)) for row in values.T.tolist())
        return dict(zip(self._rules, rows, strict=True))

    def _by_seed(self, study: Standings, against: str) -> np.ndarray:
        """A problem's costs, with a row for each seed and a column for each rule."""
        checks.choice("against", against, COSTS)
        # Without test seeds, as when the seeds make no difference, the tuning runs stand in.
        unfailed = {name: each for name, each in study.leaders.items() if not each.failures}
        runs = {name: each.runs for name, each in (study.tests or unfailed).items()}
        costs = np.full((max(map(len, runs.values()), default=1), len(self._rules)), np.inf)
        for name, own in runs.items():
            costs[:, self._rules.index(name)] = [run.score(study.target, against) for run in own]
        return costs

    def _medians(self, against: str) -> np.ndarray:
        """The median costs, with a row for each problem and a column for each rule."""
        return np.array([np.median(self._by_seed(x, against), 0) for x in self.studies.values()])

    @functools.cached_property
    def _resampled(self) -> np.ndarray:
        """Scores, with a row for each resample. The rules share the seeds that it draws."""
        rng, medians = np.random.default_rng(0), []
        for study in self.studies.values():
            costs = self._by_seed(study, "evaluations")
            drawn = rng.integers(len(costs), size=(_RESAMPLES, len(costs)))
            medians.append(np.median(costs[drawn], axis=1))
        return _areas(np.stack(medians, axis=1)) if medians else np.zeros((1, 0))


def _ratios(costs: np.ndarray) -> np.ndarray:
    """Each cost over the least along the last axis, which is that of the rules.

    Where the start meets the target, all costs are 0, and their ratios are 1.
    """
    least = costs.min(-1, keepdims=True, initial=np.inf)
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(np.isinf(costs), np.inf, np.where(costs == least, 1.0, costs / least))


def _areas(costs: np.ndarray) -> np.ndarray:
    """The mean height of each rule's profile, from costs whose last axes are problems and rules.

    A problem raises a profile from its ratio onwards, so it adds what is left of the range.
    """
    return (np.maximum(LARGEST_RATIO - _ratios(costs), 0) / (LARGEST_RATIO - 1)).mean(-2)


def _interval(samples: np.ndarray) -> np.ndarray:
    """The lower and the upper end of the central 95% of each column."""
    return np.quantile(samples, [(1 - LEVEL) / 2, (1 + LEVEL) / 2], axis=0)


def _failure(study: Standings, rule: str) -> str | None:
    """Words for why a rule failed on a problem, if it did."""
    if rule in study.errors:
        return f"raised {study.errors[rule]}"
    is_tested = rule in study.tests
    runs = study.tests[rule].runs if is_tested else study.leaders[rule].runs
    failed = [run for run in runs if run.failed]
    if not failed or (is_tested and 2 * len(failed) < len(runs)):
        return None
    where = f"on {len(failed)} of {len(runs)} test seeds" if is_tested else "at every setting"
    first = failed[0]
    cause = first.result.message if first.status == Status.DIVERGED else "Its value is not finite."
    return f"diverged {where}. {cause}"
