"""The learners that a caller asks for, read and resolved into candidates."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from jaxgd._models.additive.summary import INTERCEPT
from jaxgd._models.additive.term import Term
from jaxgd._models.design.columns import first_few
from jaxgd._models.design.design import Design
from jaxgd._models.design.table import FeatureTable
from jaxgd.boosting._engine.candidates import Candidates
from jaxgd.boosting._learners.linear import Linear
from jaxgd.families._base import Label

#: The learners of each column or tuple of columns. The key () stands for every column they suit.
Requests = dict[tuple[str, ...], list[Term]]
#: The requests of each of a family's parameters, or under `None` those of every predictor.
RequestsByParameter = dict[Label | None, Requests]
#: What a caller may give as `learners`.
Learners = Term | list[Term] | Mapping[Any, Any] | None

_EXPECTED = "a learner, such as jaxgd.boosting.spline(), or a list of them"


def read_learners(learners: object) -> RequestsByParameter:
    """The requests for each parameter, or under `None` those for every predictor."""
    if isinstance(learners, Mapping) and any(isinstance(x, Mapping) for x in learners.values()):
        return {parameter: _read_requests(own) for parameter, own in learners.items()}
    return {None: _read_requests(learners)}


def _read_requests(learners: object) -> Requests:
    """One predictor's `learners`, by column."""
    if learners is None:
        return {}
    if not isinstance(learners, Mapping):
        return {(): _as_list("learners", learners, f"a dict by column name, {_EXPECTED}")}
    requests: Requests = {}
    for key, own in learners.items():
        names = tuple(map(str, key)) if isinstance(key, tuple) and key else (str(key),)
        requests.setdefault(names, []).extend(_as_list(f"learners[{key!r}]", own, _EXPECTED))
    return requests


def _as_list(label: str, given: object, expected: str) -> list[Term]:
    learners = list(given) if isinstance(given, list | tuple) else [given]
    terms = [learner for learner in learners if isinstance(learner, Term)]
    if len(terms) < len(learners):
        raise TypeError(f"{label} must be {expected}, got {given!r}")
    return terms


def read_mandatory(mandatory: object) -> tuple[str, ...]:
    """The names of the mandatory columns, each once."""
    names = [mandatory] if isinstance(mandatory, str) else mandatory
    if not isinstance(names, Iterable):
        raise TypeError(f"mandatory must be a list of column names, got {mandatory!r}")
    return tuple(dict.fromkeys(map(str, names)))


def factors_among(learners: RequestsByParameter) -> list[str]:
    """The columns whose values are levels, whatever their type."""
    pairs = (pair for requests in learners.values() for pair in requests.items())
    return [key[0] for key, own in pairs if key and any(x.of_levels for x in own)]


def make_candidates(
    table: FeatureTable,
    learners: RequestsByParameter,
    parameters: tuple[Label, ...],
    mandatory: tuple[str, ...],
    as_in_mboost: bool,
) -> Candidates:
    """Number the learners that compete on this table.

    `as_in_mboost` makes a factor's first level a baseline, with no linear learner.
    """
    design = table.design
    for name in mandatory:
        design.place(name, " to make mandatory")
    by_predictor = _by_predictor(learners, parameters, design.names)
    each = [_resolve(table, own, mandatory, as_in_mboost) for own in by_predictor]
    without_lines = frozenset.intersection(*(unlined for _, unlined in each))
    # Once centred, the indicators of two levels are the same learner.
    several = {name for name, levels in design.levels.items() if len(levels) > 2}
    design = design.completed(() if as_in_mboost else several - without_lines)
    if INTERCEPT in design.terms:
        raise ValueError(f"X has a column called {INTERCEPT!r}; rename it or leave it out")
    terms = dict.fromkeys(term for own, _ in each for term in own if term.size > 1)
    candidates = Candidates(
        design, dict(enumerate(terms, 1 + len(design.terms))), without_lines, mandatory
    )
    if len(each) == 1:
        return candidates
    barred = np.zeros((len(each), len(candidates.widths)), bool)
    for row, (own, unlined) in zip(barred, each, strict=True):
        row[1 + candidates.terms_of(unlined)] = True
        row[[number for number, term in candidates.blocks.items() if term not in own]] = True
    return dataclasses.replace(candidates, barred=barred)


def _by_predictor(
    learners: RequestsByParameter, parameters: tuple[Label, ...], columns: tuple[str, ...]
) -> list[Requests]:
    """The requests of each predictor in turn, or just one set if they all share it."""
    if list(learners) == [None]:
        # With no inner dict, as in {"mu": spline(), "sigma": []}, only the keys tell what they are.
        shared, keys = learners[None], [(str(name),) for name in parameters]
        if shared and all(key in keys and key[0] not in columns for key in shared):
            return [{(): shared[key]} if key in shared else {} for key in keys]
        return [shared]
    if unknown := [name for name in learners if name not in parameters]:
        known = (
            f"those are {first_few(parameters, 10)}" if parameters else "it has just one predictor"
        )
        raise ValueError(
            f"a dict of dicts gives learners by parameter, but {unknown[0]!r} is not one of the "
            f"family's: {known}"
        )
    return [learners.get(name, {}) for name in parameters]


def _resolve(
    table: FeatureTable, requests: Requests, mandatory: tuple[str, ...], as_in_mboost: bool
) -> tuple[list[Term], frozenset[str]]:
    """One predictor's terms, and the columns that have no line in it."""
    if () in requests:
        requests = _for_every_column(table.design, requests[()], mandatory)
    terms, lined = [], set()
    for key in sorted(requests, key=lambda key: list(map(table.design.place, key))):
        for learner in requests[key]:
            if learner == Linear() and len(key) == 1:
                lined.add(key[0])
            else:
                terms.append((learner.as_in_mboost() if as_in_mboost else learner).on(table, key))
    return terms, frozenset({name for key in requests for name in key} - lined | set(mandatory))


def _for_every_column(design: Design, learners: list[Term], mandatory: tuple[str, ...]) -> Requests:
    """Requests that give each learner the columns of its type. Other columns keep their lines."""
    if not learners:
        return {(name,): [] for name in design.names}
    requests: Requests = {}
    for learner in learners:
        suited = [x for x in design.names if (x in design.levels) == learner.of_levels]
        suited = [x for x in suited if x != learner.by and x not in mandatory]
        if learner == Linear():
            suited = list(design.names)
        elif not suited:
            needed = "factor" if learner.of_levels else "numeric column"
            raise ValueError(f"learners={learner!r} suits no column: X has no {needed} for it")
        for name in suited:
            requests.setdefault((name,), []).append(learner)
    return requests
