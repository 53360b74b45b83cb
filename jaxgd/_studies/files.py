"""Studies in a file: a JSON description and arrays, with no code.

A study lists its `groups`, each the `Result` of many runs with two leading axes, and its `starts`.
A run names its group, its place in it and its start. A tree is stored as nested dicts, lists and
tuples, so one of the caller's classes comes back as a dict of its fields.
"""

import dataclasses
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxgd._core import storage
from jaxgd._core.encoding import pack, unpack
from jaxgd._core.layout import Layout
from jaxgd._core.result import History, Result
from jaxgd._core.trees import PyTree, is_array
from jaxgd._studies.runs import Candidate, StudyRun
from jaxgd._studies.scores import HeldOutScore
from jaxgd._studies.settings import describe, is_number, plain

if TYPE_CHECKING:
    from jaxgd._studies.study import Study

STUDY, BENCHMARK = "study", "benchmark"
VERSION = 1

_Arrays = dict[str, np.ndarray]


def save(path: str | os.PathLike[str], kind: str, studies: dict[str, "Study"]) -> None:
    arrays: _Arrays = {}
    described = {name: _describe_study(study, arrays) for name, study in studies.items()}
    storage.write(path, kind, VERSION, {"studies": described}, arrays)


def _describe_study(study: "Study", arrays: _Arrays) -> dict[str, Any]:
    groups: dict[int, tuple[int, Result]] = {}
    starts: dict[int, tuple[int, Layout]] = {}

    def of_runs(runs: list[StudyRun]) -> list[dict[str, Any]]:
        return [
            {
                "seed": run.seed,
                "seconds": run.seconds,
                "compile_seconds": run.compile_seconds,
                "group": groups.setdefault(id(run._results), (len(groups), run._results))[0],
                "place": run._place,
                "start": starts.setdefault(id(run._layout), (len(starts), run._layout))[0],
            }
            for run in runs
        ]

    candidates = [
        {
            "name": each.name,
            "settings": {k: _setting(x, each.labels[k]) for k, x in each.settings.items()},
            "labels": each.labels,
            "edges": each.edges,
            "runs": of_runs(each.runs),
        }
        for each in study.candidates
    ]
    return {
        "candidates": candidates,
        "tests": {name: of_runs(score.runs) for name, score in study.tests.items()},
        "groups": [_describe_result(results, arrays) for _, results in groups.values()],
        "starts": [_describe_layout(layout, arrays) for _, layout in starts.values()],
        **{name: getattr(study, name) for name in ("scored_on", "target", "errors", "is_random")},
    }


def fields_of(description: dict[str, Any], arrays: _Arrays) -> dict[str, Any]:
    """The arguments of `Study`."""
    groups = [_result(x, arrays) for x in description["groups"]]
    starts = [_layout(x, arrays) for x in description["starts"]]

    def run_of(x: dict[str, Any]) -> StudyRun:
        (row, column), seconds = x["place"], (x["seconds"], x["compile_seconds"])
        return StudyRun(x["seed"], *seconds, groups[x["group"]], (row, column), starts[x["start"]])

    def candidate_of(x: dict[str, Any]) -> Candidate:
        settings = {key: _tree(value, arrays) for key, value in x["settings"].items()}
        return Candidate(x["name"], settings, x["labels"], list(map(run_of, x["runs"])), x["edges"])

    target, tests = description["target"], description["tests"]
    return {
        "candidates": list(map(candidate_of, description["candidates"])),
        "tests": {
            name: HeldOutScore(list(map(run_of, runs)), target) for name, runs in tests.items()
        },
        **{name: description[name] for name in ("scored_on", "target", "errors", "is_random")},
    }


def _setting(value: Any, label: str) -> Any:
    """A schedule, like any other object, is kept as its label."""

    def is_plain(x: Any) -> bool:
        return all(map(is_plain, x)) if type(x) in (tuple, list) else _is_scalar(plain(x))

    return _describe_tree(jax.tree.map(plain, value), {}) if is_plain(value) else label


def _describe_result(result: Any, arrays: _Arrays) -> dict[str, Any]:
    fields = {x.name: getattr(result, x.name) for x in dataclasses.fields(result)}
    return {
        name: (_describe_result if isinstance(x, History) else _describe_tree)(x, arrays)
        for name, x in fields.items()
        if x is not None
    }


def _result(fields: dict[str, Any], arrays: _Arrays) -> Result:
    def build(kind: Callable[..., Any], given: dict[str, Any], **ready: Any) -> Any:
        trees = {name: _tree(x, arrays) for name, x in given.items() if name not in ready}
        return kind(**{x.name: None for x in dataclasses.fields(kind)} | trees | ready)  # type: ignore[arg-type]

    return build(Result, fields, history=build(History, fields["history"]))


def _describe_layout(layout: Layout, arrays: _Arrays) -> dict[str, Any]:
    """The leaves that pass through are stored once, and not with each run."""
    passed = (0 if chosen else x for x, chosen in zip(layout.leaves, layout.optimised, strict=True))
    return {
        "leaves": _describe_tree(layout.treedef.unflatten(passed), arrays),
        "optimised": _describe_tree(layout.treedef.unflatten(layout.optimised), arrays),
    }


def _layout(description: dict[str, Any], arrays: _Arrays) -> Layout:
    leaves, treedef = jax.tree.flatten(_tree(description["leaves"], arrays))
    optimised = jax.tree.leaves(_tree(description["optimised"], arrays))
    return Layout(treedef, tuple(leaves), tuple(optimised), float64=False, returns_numpy=True)


def _is_scalar(x: Any) -> bool:
    return x is None or isinstance(x, bool | int | float | str)


def _describe_tree(tree: PyTree, arrays: _Arrays) -> Any:
    if is_array(tree):
        return pack(tree, arrays)
    if _is_scalar(tree):
        return tree
    if jax.tree_util.all_leaves([tree]):
        return describe(tree)
    children = jax.tree.leaves_with_path(tree, is_leaf=lambda x: x is not tree)
    items = [_describe_tree(child, arrays) for _, child in children]
    if type(tree) in (list, tuple):
        return {type(tree).__name__: items}
    keys = [
        getattr(path[0], "key", jax.tree_util.keystr(path, simple=True)) for path, _ in children
    ]
    keys = keys if all(map(is_number, keys)) else list(map(str, keys))
    return {"dict": list(zip(keys, items, strict=True))}


def _tree(entry: Any, arrays: _Arrays) -> PyTree:
    if not isinstance(entry, dict):
        return entry
    if "array" in entry:
        return unpack(entry, arrays)
    if "dict" in entry:
        return {key: _tree(x, arrays) for key, x in entry["dict"]}
    ((kind, items),) = entry.items()
    return {"list": list, "tuple": tuple}[kind](_tree(x, arrays) for x in items)
