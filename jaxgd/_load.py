"""Open a saved result, model, study or benchmark."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from jaxgd._core import result_file, storage, transfers
from jaxgd._core.result import History, Result, saved_fields
from jaxgd._core.trees import PyTree
from jaxgd._studies import files
from jaxgd._studies.checkpoint import PROBLEM_FILE
from jaxgd._studies.files import SavedStudy
from jaxgd._studies.report import Report
from jaxgd._studies.study import Study

_LIKE_PARAMS = ("params", "standard_errors", "history.params")


def load(path: str | os.PathLike[str], like: PyTree = None, *, state: PyTree = None) -> Any:
    """The `Result`, model, `Study` or `Report` that `.save(path)` wrote. It runs no code from it.

    Args:
        path: The file.
        like: For a `Result`, a tree like its `params`, such as `x0`. It gives their structure,
            their shardings and leaves such as functions. Any array may be a `jax.ShapeDtypeStruct`.
            Without it, `params` are nested dicts of NumPy arrays.
        state: The same for the model state.

    Raises:
        ValueError: If the file is damaged, holds none of these or comes from a newer jaxgd, or if
            a template does not match it.
    """
    # Imported here, so that `import jaxgd` does not pay for models.
    from jaxgd._models.additive.model import shared_fields
    from jaxgd.boosting import BoostedModel
    from jaxgd.glm import GLM

    path = storage.local_path("path", path)
    _refuse_checkpoint(path)
    models = {model.KIND: model for model in (BoostedModel, GLM)}
    versions = {kind: model.VERSION for kind, model in models.items()}
    versions |= dict.fromkeys((files.STUDY, files.BENCHMARK), files.VERSION)
    versions[result_file.KIND] = result_file.VERSION
    file = storage.open_lazily(path, versions)
    file.verify()
    kind, description = file.kind, file.description
    if kind != result_file.KIND and not (like is None and state is None):
        raise ValueError(f"like and state are for a saved Result, but {path} holds a {kind}")
    try:
        if kind == result_file.KIND:
            return _result(result_file.SavedFields(file), like, state)
        arrays = {name: x.read() for name, x in file.arrays.items()}
        if kind in models:
            return models[kind]._restore(description, arrays, **shared_fields(description, arrays))
        studies = _studies(description["studies"], arrays)
        return Report(studies) if kind == files.BENCHMARK else studies[""]
    except result_file.MismatchError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise storage.DamagedFileError(
            f"{path} is damaged: it does not hold a whole {kind} ({error!r})"
        ) from None


@transfers.explicit()
def _result(saved: result_file.SavedFields, like: PyTree, state: PyTree) -> Result:
    def tree(field: str) -> PyTree:
        if field == "params" and like is not None:
            return saved.matched(field, like, "like")
        if field == "state" and state is not None:
            return saved.matched(field, state, "state")
        if field in _LIKE_PARAMS and like is not None:
            return saved.arranged(field, like)
        return saved.nested(field, has_lists=field not in ("state", *_LIKE_PARAMS))

    fields = {name: tree(name) for name in saved_fields(Result)}
    history = History(**{name: tree(f"history.{name}") for name in saved_fields(History)})
    return Result(**fields, history=history, rule_state=None)


def _refuse_checkpoint(path: Path) -> None:
    """Say how to open a folder of checkpoints, which `load` cannot."""
    if any(path.glob("step-*.safetensors")):
        raise ValueError(f"{path} is a folder of checkpoints. {storage.OPEN_CHECKPOINT}")
    if any(path.glob(PROBLEM_FILE)) or any(path.glob(f"*/{PROBLEM_FILE}")):
        raise ValueError(f"{path} is a study's checkpoint. Repeat its call to get the study.")


def _studies(saved: dict[str, SavedStudy], arrays: dict[str, np.ndarray]) -> dict[str, Study]:
    return {name: files.decode_study(Study, each, arrays) for name, each in saved.items()}
