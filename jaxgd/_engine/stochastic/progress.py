"""How far a stochastic run has come, and that state as the contents of a checkpoint."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._core.recording import default_stride
from jaxgd._core.trees import host_array, named_leaves
from jaxgd._engine.checkpoint_folder import Contents
from jaxgd._engine.stochastic.identity import METRICS
from jaxgd._engine.stochastic.records import Records
from jaxgd._engine.stochastic.settings import Settings
from jaxgd._engine.stochastic.step import Carry
from jaxgd._engine.stochastic.stepper import Stepper
from jaxgd._engine.stochastic.validation import ValidationLog


@dataclasses.dataclass
class Progress:
    """All of a run's state but the carry. Only a stream counts `epoch` and `epoch_start`."""

    records: Records
    validation: ValidationLog = dataclasses.field(default_factory=ValidationLog)
    step: int = 0
    epoch: int = 0
    epoch_start: int = 0
    aux: list[Any] = dataclasses.field(default_factory=list)
    worsened: bool = False


def pack(stepper: Stepper, progress: Progress) -> Contents:
    records, log = progress.records, progress.validation
    best_params, best_state = log.best_point or ([], [])
    groups = {name: jax.tree.leaves(part) for name, part in stepper.carry._asdict().items()}
    groups |= {"best_params": best_params, "best_state": best_state, "aux": progress.aux}
    arrays = {
        f"{name}/{i}": _stored(x) for name, leaves in groups.items() for i, x in enumerate(leaves)
    }
    arrays |= {f"history/{name}": _stored(x) for name, x in records.columns().items()}
    arrays |= {
        "epoch_sums": records.epoch_sums,
        "last_batches": records.last_batches,
        "validation/step": np.array(log.steps, np.int64),
        "validation/value": np.array(log.values, np.float64),
        "validation/counted": np.array(log.counted, bool),
    }
    description = {
        "step": progress.step,
        "epoch": progress.epoch,
        "epoch_start": progress.epoch_start,
        "stride": records.stride,
        "best_index": log.best_index,
        "paths": {name: _paths(part) for name, part in stepper.carry._asdict().items()},
        "worsened": progress.worsened,
    }
    return description, arrays


def fits_rule(contents: Contents, stepper: Stepper) -> bool:
    stored = _under(contents[1], "rule_state")
    return _on_host(stored, jax.tree.leaves(stepper.carry.rule_state)) is not None


def unpack(
    contents: Contents, stepper: Stepper, settings: Settings, differences: dict[str, str]
) -> Progress:
    """Load the carry into `stepper`. Of a forced resume, whatever no longer fits starts afresh."""
    description, arrays = contents
    carry = stepper.carry._asdict()
    for name, part in carry.items():
        leaves = _restored(_under(arrays, name), jax.tree.leaves(part), stepper)
        new_rule = name == "rule_state" and "rule" in differences
        if leaves is not None and not (new_rule and description["paths"][name] != _paths(part)):
            if new_rule:  # `inject_hyperparams` keeps the rate in the state, and the new one counts
                pairs = zip(named_leaves(part, ""), leaves, strict=True)
                leaves = [new if ".hyperparams[" in path else old for (path, new), old in pairs]
            carry[name] = jax.tree.unflatten(jax.tree.structure(part), leaves)
        elif not new_rule:
            raise ValueError(f"the checkpoint's {name} has another structure than this run's")
        else:
            carry[name] = stepper.new_rule_state(carry["params"])
    stepper.leaves = jax.tree.leaves(Carry(**carry))

    step, epoch_start = description["step"], description["epoch_start"]
    records = _records(contents, stepper, settings, METRICS not in differences)
    records.epoch_sums, records.last_batches = arrays["epoch_sums"], arrays["last_batches"]
    records.epoch_is_over = step == epoch_start
    progress = Progress(records, step=step, epoch=description["epoch"], epoch_start=epoch_start)
    progress.worsened = description["worsened"]
    aux = _under(arrays, "aux")
    if len(aux) == len(shapes := jax.tree.leaves(stepper.aux_shape)):
        progress.aux = [_loaded(aux[str(i)], like) for i, like in enumerate(shapes)]
    if not any(name.startswith(("validation", "patience")) for name in differences):
        progress.validation = _validation_log(contents, stepper)
    return progress


def _validation_log(contents: Contents, stepper: Stepper) -> ValidationLog:
    description, arrays = contents
    steps, values, counted = (
        arrays[f"validation/{name}"].tolist() for name in ("step", "value", "counted")
    )
    log = ValidationLog(steps, values, counted, description["best_index"])
    if "best_params/0" in arrays:
        carry = stepper.carry
        params = _restored(_under(arrays, "best_params"), jax.tree.leaves(carry.params), stepper)
        state = _restored(_under(arrays, "best_state"), jax.tree.leaves(carry.state), stepper)
        log.best_point = (params or [], state or [])
    return log


def _records(contents: Contents, stepper: Stepper, settings: Settings, fit: bool) -> Records:
    """The saved history, going on at this call's `record_every` and `record_params`."""
    description, stored = contents[0], _under(contents[1], "history")
    stride = settings.record_every or default_stride(description["step"])
    lacks_params = settings.record_params and "params/0" not in stored
    if not fit or (lacks_params and settings.resume == "force"):
        return Records(stride)
    columns = {name: stored[name] for name in ("step", "sums", "grad_norm")}
    for i, like in enumerate(jax.tree.leaves(stepper.carry.params) * settings.record_params):
        name, shape = f"params/{i}", (len(stored["step"]), *like.shape)
        columns[name] = (
            np.full(shape, np.nan, like.dtype) if lacks_params else _loaded(stored[name], like)
        )
    records = Records(stride, [columns])
    if stride > description["stride"] and stride % description["stride"] == 0:
        records.coarsen(stride)
    return records


def _paths(tree: Any) -> list[str]:
    return [path for path, _ in named_leaves(tree, "")]


def _under(arrays: dict[str, np.ndarray], group: str) -> dict[str, np.ndarray]:
    prefix = group + "/"
    return {name.removeprefix(prefix): x for name, x in arrays.items() if name.startswith(prefix)}


def _restored(stored: dict[str, np.ndarray], like: list[Any], stepper: Stepper) -> list[Any] | None:
    """The leaves of a group on the run's devices, or `None` if they are not like `like`."""
    leaves = _on_host(stored, like)
    return None if leaves is None else stepper.adopt(leaves)


def _on_host(stored: dict[str, np.ndarray], like: list[Any]) -> list[Any] | None:
    if len(stored) != len(like):
        return None
    leaves = [_loaded(stored[str(i)], x) for i, x in enumerate(like)]
    return leaves if [x.shape for x in leaves] == [x.shape for x in like] else None


def _stored(x: Any) -> np.ndarray:
    array = host_array(x)
    return np.stack([array.real, array.imag], axis=-1) if array.dtype.kind == "c" else array


def _loaded(array: Any, like: Any) -> Any:
    if jax.dtypes.issubdtype(like.dtype, jax.dtypes.prng_key):
        return jax.random.wrap_key_data(array, impl=jax.random.key_impl(jnp.zeros((), like.dtype)))
    if like.dtype.kind == "c":
        array = array[..., 0] + 1j * array[..., 1]
    return np.asarray(array, like.dtype)
