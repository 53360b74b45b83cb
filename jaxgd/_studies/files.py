"""Studies in a file: a JSON description and arrays, with no code.

A study lists its `groups`, each the `Result` of many runs with two leading axes, and its `starts`.
A run names its group, its place in it and its start.
"""

import dataclasses
import os
from collections.abc import Mapping
from typing import TypedDict, TypeVar

import jax

from jaxgd._core import storage
from jaxgd._core.layout import Layout
from jaxgd._core.result import History, Result
from jaxgd._core.trees import PyTree
from jaxgd._studies.candidates import Candidate
from jaxgd._studies.plain_trees import Arrays, Json, decode_tree, encode_tree, is_json_scalar
from jaxgd._studies.run import Place, StudyRun
from jaxgd._studies.scores import HeldOutScore
from jaxgd._studies.settings import is_sequence, python_scalar
from jaxgd._studies.standings import Standings

STUDY, BENCHMARK = "study", "benchmark"
VERSION = 1

S = TypeVar("S", bound=Standings)


class _SavedRun(TypedDict):
    seed: int
    seconds: float
    compile_seconds: float
    group: int
    place: list[int]
    start: int


class _SavedCandidate(TypedDict):
    name: str
    settings: dict[str, Json]
    labels: dict[str, str]
    edges: list[str]
    runs: list[_SavedRun]


class _SavedLayout(TypedDict):
    leaves: Json  # those that pass through, which are stored once and not with each run
    optimised: Json


class SavedStudy(TypedDict):
    """The description of one study. A file's has these under "studies", by name."""

    candidates: list[_SavedCandidate]
    tests: dict[str, list[_SavedRun]]
    groups: list[dict[str, Json]]  # the fields of a `Result` that are not `None`
    starts: list[_SavedLayout]
    scored_on: str | None
    target: float | None
    errors: dict[str, str]
    is_random: bool


def save(path: str | os.PathLike[str], kind: str, studies: Mapping[str, Standings]) -> None:
    """Write the studies to one file, whose `kind` is `STUDY` or `BENCHMARK`."""
    arrays: Arrays = {}
    saved = {name: _encode_study(study, arrays) for name, study in studies.items()}
    storage.write(path, kind, VERSION, {"studies": saved}, arrays)


def _encode_study(study: Standings, arrays: Arrays) -> SavedStudy:
    runs = [run for owner in study.candidates for run in owner.runs]
    runs += [run for score in study.tests.values() for run in score.runs]
    groups = {id(run._results): run._results for run in runs}
    layouts = {id(run._layout): run._layout for run in runs}
    group_numbers = {key: number for number, key in enumerate(groups)}
    layout_numbers = {key: number for number, key in enumerate(layouts)}

    def encode_run(run: StudyRun) -> _SavedRun:
        return _SavedRun(
            seed=run.seed,
            seconds=run.seconds,
            compile_seconds=run.compile_seconds,
            group=group_numbers[id(run._results)],
            place=list(run._place),
            start=layout_numbers[id(run._layout)],
        )

    def encode_candidate(each: Candidate) -> _SavedCandidate:
        return _SavedCandidate(
            name=each.name,
            settings={k: _encode_setting(x, each.labels[k]) for k, x in each.settings.items()},
            labels=each.labels,
            edges=each.edges,
            runs=list(map(encode_run, each.runs)),
        )

    return SavedStudy(
        candidates=list(map(encode_candidate, study.candidates)),
        tests={name: list(map(encode_run, score.runs)) for name, score in study.tests.items()},
        groups=[_encode_fields(results, arrays) for results in groups.values()],
        starts=[_encode_layout(layout, arrays) for layout in layouts.values()],
        scored_on=study.scored_on,
        target=study.target,
        errors=study.errors,
        is_random=study.is_random,
    )


def decode_study(kind: type[S], saved: SavedStudy, arrays: Arrays) -> S:
    """The study that `save` described, as an instance of `kind`."""
    groups = [_decode_result(x, arrays) for x in saved["groups"]]
    layouts = [_decode_layout(x, arrays) for x in saved["starts"]]

    def decode_run(run: _SavedRun) -> StudyRun:
        return StudyRun(
            seed=run["seed"],
            seconds=run["seconds"],
            compile_seconds=run["compile_seconds"],
            _results=groups[run["group"]],
            _place=Place(*run["place"]),
            _layout=layouts[run["start"]],
        )

    def decode_candidate(each: _SavedCandidate) -> Candidate:
        return Candidate(
            name=each["name"],
            settings={key: decode_tree(x, arrays) for key, x in each["settings"].items()},
            labels=each["labels"],
            runs=list(map(decode_run, each["runs"])),
            edges=each["edges"],
        )

    return kind(
        candidates=list(map(decode_candidate, saved["candidates"])),
        scored_on=saved["scored_on"],
        target=saved["target"],
        tests={
            name: HeldOutScore(list(map(decode_run, runs)), saved["target"])
            for name, runs in saved["tests"].items()
        },
        errors=saved["errors"],
        is_random=saved["is_random"],
    )


def _encode_setting(value: object, label: str) -> Json:
    """A setting's value if that is plain data. A schedule, like any other object, is its label."""
    return encode_tree(jax.tree.map(python_scalar, value), {}) if _is_plain(value) else label


def _is_plain(value: object) -> bool:
    if is_sequence(value):
        return all(map(_is_plain, value))
    return is_json_scalar(python_scalar(value))


def _encode_fields(record: Result | History, arrays: Arrays) -> dict[str, Json]:
    saved: dict[str, Json] = {}
    for field in dataclasses.fields(record):
        value = getattr(record, field.name)
        if isinstance(value, History):
            saved[field.name] = _encode_fields(value, arrays)
        elif value is not None:
            saved[field.name] = encode_tree(value, arrays)
    return saved


def _decode_result(saved: Mapping[str, Json], arrays: Arrays) -> Result:
    others = dict(saved)
    columns = others.pop("history")
    if not isinstance(columns, Mapping):
        raise TypeError(f"expected the columns of a history, got {columns!r}")
    history = History(**_decode_fields(History, columns, arrays))
    return Result(**_decode_fields(Result, others, arrays) | {"history": history})


def _decode_fields(
    kind: type[Result | History], saved: Mapping[str, Json], arrays: Arrays
) -> dict[str, PyTree]:
    """Every field of `kind`, with `None` for those that were not saved."""
    fields = dict.fromkeys(field.name for field in dataclasses.fields(kind))
    return fields | {name: decode_tree(x, arrays) for name, x in saved.items()}


def _encode_layout(layout: Layout, arrays: Arrays) -> _SavedLayout:
    pairs = zip(layout.leaves, layout.optimised, strict=True)
    passed_through = [0 if is_optimised else leaf for leaf, is_optimised in pairs]
    return _SavedLayout(
        leaves=encode_tree(layout.treedef.unflatten(passed_through), arrays),
        optimised=encode_tree(layout.treedef.unflatten(layout.optimised), arrays),
    )


def _decode_layout(saved: _SavedLayout, arrays: Arrays) -> Layout:
    leaves, treedef = jax.tree.flatten(decode_tree(saved["leaves"], arrays))
    optimised = jax.tree.leaves(decode_tree(saved["optimised"], arrays))
    return Layout(treedef, tuple(leaves), tuple(optimised), float64=False, returns_numpy=True)
