"""What makes a run the same run: its settings, its arrays' checksums and its traced functions."""

import dataclasses
import functools
import zlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax

from jaxgd._core import optax_rule
from jaxgd._core.trees import PyTree, is_array, is_inexact, named_leaves
from jaxgd._jax.digest import Digest
from jaxgd._train.data.source import Comparison
from jaxgd._train.devices.checksums import Checksum
from jaxgd._train.devices.shards import Shards, is_split_among_processes
from jaxgd._train.settings import Settings
from jaxgd._train.stepper import Stepper
from jaxgd._train.validation import Validator

LAYOUT = "the parameters' layout"
METRICS = "the metrics' count"
FUNCTIONS = {
    "loss": "the loss",
    "rule": "the rule or its learning rate",
    "validation_loss": "the validation loss",
    "weight": "the weight",
}
ARRAYS = {
    "start": "the start (x0, state or rule_state)",
    "args": "args",
    "data": "the data",
    "validation": "the validation data",
}

# Raise this with any change to what `_digests` traces or to how `Digest` reads it. Older
# checkpoints then resume as they do under another JAX, instead of being refused.
_TRACING = 1
_SIZED_NUMBERS = 4096
_ROUNDING = 1e-5


@dataclasses.dataclass(frozen=True)
class Identity:
    """The part of a checkpoint's description that says whose it is. All of it is plain JSON.

    Attributes:
        facts: Settings and shapes.
        checksums: For each topic of `ARRAYS`, a checksum for each leaf, by its path.
        captured: The checksums of the other floating arrays that the loss and the rule use.
        digests: For each topic of `FUNCTIONS`, what traced it and its digest.
        start_sizes: A norm for each floating leaf of the start.
        computed_by: The JAX and the device, which decide how a random start is rounded.
        unchecked: Words for what none of these cover.
    """

    facts: dict[str, Any]
    checksums: dict[str, dict[str, int]]
    captured: list[int]
    digests: dict[str, list[str]]
    start_sizes: list[float]
    computed_by: str
    unchecked: list[str]

    def compare(self, saved: "Identity") -> Comparison:
        found = differing_facts(self.facts, saved.facts)
        unchecked = list(self.unchecked)
        for topic, words in ARRAYS.items():
            mine, theirs = (x.checksums.get(topic, {}) for x in (self, saved))
            if list(mine.values()) == list(theirs.values()):
                continue
            if topic == "start" and self._starts_alike(saved):
                unchecked.append(f"the start beyond rounding (saved by {saved.computed_by})")
                continue
            paths = [path for path in mine | theirs if mine.get(path) != theirs.get(path)]
            where = ", ".join(paths[:3]) + ", ..." * (len(paths) > 3)
            found[topic] = f"{words} has other values" + f", in {where}" * bool(where)
        if self.captured != saved.captured:
            found["captured"] = "the loss or the rule captures an array with other values"
        for topic, (traced_by, digest) in self.digests.items():
            saved_by, saved_digest = saved.digests.get(topic, (traced_by, None))
            if digest != saved_digest and traced_by == saved_by:
                found[topic] = f"{FUNCTIONS[topic]} has other code or constants"
            elif digest != saved_digest:
                unchecked.append(f"{FUNCTIONS[topic]} (saved by {saved_by})")
        return Comparison(found, unchecked)

    def _starts_alike(self, saved: "Identity") -> bool:
        return (
            self.computed_by != saved.computed_by
            and len(self.start_sizes) == len(saved.start_sizes)
            and np.allclose(self.start_sizes, saved.start_sizes, _ROUNDING, 0, equal_nan=True)
        )


def differing_facts(mine: dict[str, Any], theirs: dict[str, Any]) -> dict[str, str]:
    def brief(fact: Any) -> str:
        return text if len(text := repr(fact)) <= 120 else text[:117] + "..."

    return {
        name: f"{name} is {brief(mine.get(name))}, but was {brief(theirs.get(name))}"
        for name in mine | theirs
        if mine.get(name) != theirs.get(name)
    }


def identify(
    settings: Settings,
    stepper: Stepper,
    source: Any,
    validator: Validator | None,
    start: Any,
    seed: Any,
) -> Callable[[], Identity]:
    """Every process must ask. The functions are traced when the identity is first needed."""
    step, (params, state, rule_state) = stepper.step, start
    lockstep = stepper.placement.lockstep
    facts = {
        LAYOUT: [
            f"{path}: {x.dtype.name}{list(x.shape)}" for path, x in named_leaves(params, "x0")
        ],
        **source.facts(),
        "seed": int.from_bytes(np.asarray(seed, ">u4").tobytes()),
        "average": step.averaging and step.averaging.setting,
        "validate_every": settings.validate_every,
        "patience's use": settings.patience is not None,
        METRICS: stepper.outcome.scalars.size - 1,
    }
    if settings.last_batch == "drop":
        facts["drop_last"] = True
    if step.loss.weight is not None:
        facts["the use of weight"] = True
    if step.root_key is not None:
        data, kind = step.root_key
        facts["the key"] = [str(kind), np.asarray(data).tolist(), jax.threefry_partitionable.value]

    known: dict[int, tuple[Any, int]] = {}

    def checksum(x: Any) -> int:  # an array of `args` comes again in each trace
        if id(x) not in known:
            known[id(x)] = x, Checksum().add(x).total(lockstep)
        return known[id(x)][1]

    def by_path(leaves: list[tuple[str, Any]]) -> dict[str, int]:
        # Any other object counts by what the loss makes of it.
        return {
            path: checksum(x) if is_array(x) else zlib.crc32(repr(x).encode())
            for path, x in leaves
            if isinstance(x, str | int | float | complex) or (is_array(x) and x.dtype != object)
        }

    x0 = step.loss.layout.treedef.unflatten(step.loss.layout.leaves)
    begun = named_leaves(x0, "x0") + named_leaves(state, "state")
    begun += named_leaves(rule_state, "rule_state")
    sums = {"start": by_path(begun), "args": by_path(named_leaves(step.loss.view.args, "args"))}
    unchecked: list[str] = []
    for topic, rows in (("data", source), ("validation", validator and validator.source)):
        found, more = rows.checksums() if rows else ({}, [])
        sums[topic] = {path: x.total(lockstep) for path, x in found.items()}
        unchecked += more

    @functools.cache
    def identity() -> Identity:
        with step.loss.view.on_mesh():
            digests = _digests(stepper, source, validator, checksum)
        captured = digests["loss"].captured | digests["rule"].captured
        callbacks = [f"the callbacks in {FUNCTIONS[k]}" for k, x in digests.items() if x.calls_host]
        return Identity(
            facts,
            sums,
            sorted(captured - {*sums["start"].values(), *sums["args"].values()}),
            {
                topic: [_traced_by(topic, x.uses_mesh and stepper.placement.mesh), x.text]
                for topic, x in digests.items()
            },
            [_size(x) for _, x in begun if is_inexact(x)],
            f"JAX {jax.__version__} on {stepper.placement.device.device_kind}",
            unchecked + callbacks,
        )

    if lockstep.size > 1:
        identity()  # it may need a vote
    return identity


def _digests(
    stepper: Stepper, source: Any, validator: Validator | None, checksum: Any
) -> dict[str, Digest]:
    """Of the caller's functions alone, so that jaxgd's own step is free to change."""
    step = stepper.step
    params, rule_state, state = stepper.shapes[:3]
    value = jax.ShapeDtypeStruct((), stepper.outcome.scalars.dtype)

    def batch_of(source: Any) -> PyTree:
        return jax.eval_shape(source.schema.batch, list(source.batch_shapes))

    def rule(params: PyTree, rule_state: PyTree, value: Any, grad: PyTree) -> PyTree:
        def stand_in(point: PyTree) -> Any:  # a line search's own code counts, but not the loss's
            return optax.tree.norm(point).astype(value.dtype)

        update = optax_rule.apply_rule(step.rule, rule_state, params, value, grad, stand_in)
        return step.rule.init(params), update

    loss = step.loss.differentiate
    key = jax.eval_shape(step.key, 0)
    found = {
        "loss": Digest(loss, params, state, batch_of(source), key, checksum=checksum),
        "rule": Digest(rule, params, rule_state, value, params, checksum=checksum),
    }
    if step.loss.weight is not None:
        found["weight"] = Digest(step.loss.weight_of, batch_of(source), checksum=checksum)
    if validator is not None:
        examples = params, state, batch_of(validator.source)
        found["validation_loss"] = Digest(validator.scorer.score, *examples, checksum=checksum)
    return found


def _traced_by(topic: str, mesh: Any) -> str:
    libraries = f"JAX {jax.__version__}" + f" and optax {optax.__version__}" * (topic == "rule")
    return f"{libraries}, tracing {_TRACING}" + (
        f", on a mesh of {dict(mesh.shape)}" if mesh else ""
    )


def _size(x: Any) -> float:
    """The norm of a leaf's first numbers; NaN where this process may not have them."""
    if is_split_among_processes(x):
        return np.nan
    rows = max(1, _SIZED_NUMBERS // max(1, int(np.prod(x.shape[1:]))))
    first = Shards.of(x).read((slice(rows),) * min(1, x.ndim))
    return float(np.linalg.norm(np.abs(first).astype(np.float64).ravel()))
