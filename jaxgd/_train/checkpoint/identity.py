"""What makes a run the same run: its settings, its arrays' checksums and its traced functions."""

import dataclasses
import functools
import math
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
import optax
from jax.sharding import Mesh

from jaxgd._core import optax_rule
from jaxgd._core.shards import Shards, is_split_among_processes
from jaxgd._core.trees import Array, PyTree, Shaped, is_array, is_inexact, named_leaves
from jaxgd._jax.digest import Digest
from jaxgd._train.data.permutation import Words
from jaxgd._train.data.source import Comparison, Source
from jaxgd._train.devices.checksums import Checksum
from jaxgd._train.devices.lockstep import Lockstep
from jaxgd._train.settings import Settings
from jaxgd._train.step import Start
from jaxgd._train.stepper import Stepper
from jaxgd._train.updates.dense import DenseUpdate
from jaxgd._train.validation import Validator
from jaxgd._train.validation_function import FunctionValidator

LAYOUT = "the parameters' layout"
PATIENCE = "patience's use"
METRICS = "the metrics' count"
_UPDATE = "the kind of update"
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
        """How this run differs from a saved one."""
        differences, unchecked = differing_facts(self.facts, saved.facts), list(self.unchecked)
        for topic, words in ARRAYS.items():
            mine, theirs = self.checksums.get(topic, {}), saved.checksums.get(topic, {})
            if list(mine.values()) == list(theirs.values()):
                continue
            if topic == "start" and self._starts_alike(saved):
                unchecked.append(f"the start beyond rounding (saved by {saved.computed_by})")
            else:
                differences[topic] = f"{words} has other values{_where_they_differ(mine, theirs)}"
        if self.captured != saved.captured:
            differences["captured"] = "the loss or the rule captures an array with other values"
        for topic, (traced_by, digest) in self.digests.items():
            saved_by, saved_digest = saved.digests.get(topic, (traced_by, None))
            if digest != saved_digest and traced_by == saved_by:
                differences[topic] = f"{FUNCTIONS[topic]} has other code or constants"
            elif digest != saved_digest:
                unchecked.append(f"{FUNCTIONS[topic]} (saved by {saved_by})")
        return Comparison(differences, unchecked)

    def _starts_alike(self, saved: "Identity") -> bool:
        """Whether another JAX or device may have drawn the same start, and rounded it otherwise."""
        mine, theirs = self.start_sizes, saved.start_sizes
        if self.computed_by == saved.computed_by or len(mine) != len(theirs):
            return False
        return np.allclose(mine, theirs, rtol=_ROUNDING, atol=0, equal_nan=True)


def _where_they_differ(mine: dict[str, int], theirs: dict[str, int]) -> str:
    paths = [path for path in mine | theirs if mine.get(path) != theirs.get(path)]
    if len(paths) > 3:
        paths = [*paths[:3], "..."]
    return f", in {', '.join(paths)}" if paths else ""


def differing_facts(mine: Mapping[str, object], theirs: Mapping[str, object]) -> dict[str, str]:
    """Words for each fact that differs, by its name."""

    def shortened(fact: object) -> str:
        text = repr(fact)
        return text if len(text) <= 120 else text[:117] + "..."

    if _UPDATE in mine or _UPDATE in theirs:  # a dense run does not record its kind
        mine, theirs = ({_UPDATE: DenseUpdate.kind, **facts} for facts in (mine, theirs))
    return {
        name: f"{name} is {shortened(mine.get(name))}, but was {shortened(theirs.get(name))}"
        for name in {**mine, **theirs}
        if mine.get(name) != theirs.get(name)
    }


def identify(
    settings: Settings,
    stepper: Stepper,
    source: Source,
    any_validator: Validator | FunctionValidator | None,
    start: Start,
    seed_words: Words,
) -> Callable[[], Identity]:
    """A function that gives the run's identity. Every process must ask.

    The arrays are summed now. The caller's functions are traced when the identity is first needed,
    so that a new run can do that while its step compiles.
    """
    loss, placement = stepper.step.loss, stepper.placement
    facts, checksum = (
        _facts(settings, stepper, source, start, seed_words),
        _Checksums(placement.lockstep),
    )
    validator = any_validator if isinstance(any_validator, Validator) else None
    if isinstance(any_validator, FunctionValidator):  # whose code may change, as to mend an error
        facts["validation by a function"] = True
    start_leaves = [
        *named_leaves(loss.layout.treedef.unflatten(loss.layout.leaves), "x0"),
        *named_leaves(start.state, "state"),
        *named_leaves(start.rule_state, "rule_state"),
    ]
    sums = {
        "start": checksum.by_path(start_leaves),
        "args": checksum.by_path(named_leaves(loss.view.args, "args")),
    }
    unchecked: list[str] = []
    for topic, data in (("data", source), ("validation", validator.source if validator else None)):
        found, left_out = data.checksums() if data else ({}, [])
        sums[topic] = {path: x.total(placement.lockstep) for path, x in found.items()}
        unchecked += left_out

    @functools.cache
    def identity() -> Identity:
        with loss.view.on_mesh():
            digests = _digests(stepper, source, validator, checksum)
        captured = digests["loss"].captured | digests["rule"].captured
        callbacks = [f"the callbacks in {FUNCTIONS[k]}" for k, x in digests.items() if x.calls_host]
        return Identity(
            facts=facts,
            checksums=sums,
            captured=sorted(captured - {*sums["start"].values(), *sums["args"].values()}),
            digests={
                topic: [_traced_by(topic, placement.mesh if x.uses_mesh else None), x.text]
                for topic, x in digests.items()
            },
            start_sizes=[_size(x) for _, x in start_leaves if is_inexact(x)],
            computed_by=f"JAX {jax.__version__} on {placement.device.device_kind}",
            unchecked=unchecked + callbacks,
        )

    if placement.lockstep.size > 1:
        identity()  # it may need a vote
    return identity


def _facts(
    settings: Settings, stepper: Stepper, source: Source, start: Start, seed_words: Words
) -> dict[str, object]:
    """A run's settings and shapes. One that earlier releases lacked is there only if it is used."""
    step, trained = stepper.step, named_leaves(start.params, "x0")
    facts = {
        LAYOUT: [f"{path}: {type_of(x)}" for path, x in trained],
        **source.facts(),
        "seed": int.from_bytes(np.asarray(seed_words, ">u4").tobytes()),
        "average": step.averaging.setting if step.averaging else None,
        "validate_every": settings.validate_every,
        PATIENCE: settings.patience is not None,
        METRICS: stepper.outcome.scalars.size - 1,
    }
    if settings.last_batch == "drop":
        facts["drop_last"] = True
    if step.loss.weight is not None:
        facts["the use of weight"] = True
    if step.update.kind != DenseUpdate.kind:
        facts[_UPDATE] = step.update.kind
    if step.root_key is not None:
        data, kind = step.root_key
        facts["the key"] = [str(kind), np.asarray(data).tolist(), jax.threefry_partitionable.value]
    return facts


def type_of(x: Shaped) -> str:
    """A leaf's dtype and shape as `LAYOUT` has them, such as `float32[3, 2]`."""
    return f"{x.dtype.name}{list(x.shape)}"


class _Checksums:
    """Gives each array's checksum, and remembers it: one of `args` comes again in each trace."""

    def __init__(self, lockstep: Lockstep) -> None:
        self._lockstep = lockstep
        self._totals: dict[int, int] = {}  # by `id`
        self._arrays: list[Array] = []  # held, so that no `id` is used again

    def __call__(self, x: Array) -> int:
        if id(x) not in self._totals:
            self._arrays.append(x)
            self._totals[id(x)] = Checksum().add(x).total(self._lockstep)
        return self._totals[id(x)]

    def by_path(self, leaves: list[tuple[str, PyTree]]) -> dict[str, int]:
        """Those of arrays, numbers and text. Any other leaf counts by what the loss makes of it."""
        sums = {}
        for path, x in leaves:
            if is_array(x) and x.dtype != object:
                sums[path] = self(x)
            elif isinstance(x, str | int | float | complex):
                sums[path] = zlib.crc32(repr(x).encode())
        return sums


def _digests(
    stepper: Stepper, source: Source, validator: Validator | None, checksum: _Checksums
) -> dict[str, Digest]:
    """A digest of each of the caller's functions alone, so that jaxgd's step is free to change."""
    step, params, state = stepper.step, stepper.shapes.params, stepper.shapes.state
    digest = functools.partial(Digest, checksum=checksum)

    def batch_of(source: Source) -> PyTree:
        return jax.eval_shape(source.schema.batch, list(source.batch_shapes))

    def rule(params: PyTree, rule_state: PyTree, value: jax.Array, grad: PyTree) -> PyTree:
        def stand_in(point: PyTree) -> jax.Array:
            """For the loss, whose code must not count as a line search's."""
            return optax.tree.norm(point).astype(value.dtype)

        update = optax_rule.apply_rule(step.rule, rule_state, params, value, grad, stand_in)
        return optax_rule.own_init(step.rule, params), update

    key, value = (
        jax.eval_shape(step.key, 0),
        jax.ShapeDtypeStruct((), stepper.outcome.scalars.dtype),
    )
    found = {
        "loss": digest(step.loss.differentiate, params, state, batch_of(source), key),
        "rule": digest(rule, params, stepper.shapes.rule_state, value, params),
    }
    if step.loss.weight is not None:
        found["weight"] = digest(step.loss.weight_of, batch_of(source))
    if validator is not None:
        batch = batch_of(validator.source)
        found["validation_loss"] = digest(validator.scorer.score, params, state, batch)
    return found


def _traced_by(topic: str, mesh: Mesh | None) -> str:
    """All that a digest depends on beside the function. Only digests traced alike are compared."""
    words = f"JAX {jax.__version__}"
    if topic == "rule":
        words += f" and optax {optax.__version__}"
    words += f", tracing {_TRACING}"
    return words if mesh is None else f"{words}, on a mesh of {dict(mesh.shape)}"


def _size(x: Array) -> float:
    """The norm of a leaf's first numbers; NaN where this process may not have them."""
    if is_split_among_processes(x):
        return np.nan
    rows = max(1, _SIZED_NUMBERS // max(1, math.prod(x.shape[1:])))
    first = Shards.of(x).read((slice(rows),) if x.ndim else ())
    return float(np.linalg.norm(np.abs(first).astype(np.float64).ravel()))
