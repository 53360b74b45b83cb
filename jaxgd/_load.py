"""Open a saved model, study or benchmark."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from jaxgd._core import storage
from jaxgd._studies import files
from jaxgd._studies.checkpoint import PROBLEM_FILE
from jaxgd._studies.files import SavedStudy
from jaxgd._studies.report import Report
from jaxgd._studies.study import Study


def load(path: str | os.PathLike[str]) -> Any:
    """The model, `Study` or `Report` that `.save(path)` wrote. It never runs code from a file.

    Args:
        path: The file.

    Raises:
        ValueError: If the file is damaged, holds none of these or comes from a newer jaxgd.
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
    kind, description, arrays = storage.read(path, versions)
    try:
        if kind in models:
            return models[kind]._restore(description, arrays, **shared_fields(description, arrays))
        studies = _studies(description["studies"], arrays)
        return Report(studies) if kind == files.BENCHMARK else studies[""]
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise storage.DamagedFileError(
            f"{path} is damaged: it does not hold a whole {kind} ({error!r})"
        ) from None


def _refuse_checkpoint(path: Path) -> None:
    """Say how to open a folder of checkpoints, which `load` cannot."""
    if any(path.glob("step-*.safetensors")):
        raise ValueError(f"{path} is a folder of checkpoints. {storage.OPEN_CHECKPOINT}")
    if any(path.glob(PROBLEM_FILE)) or any(path.glob(f"*/{PROBLEM_FILE}")):
        raise ValueError(f"{path} is a study's checkpoint. Repeat its call to get the study.")


def _studies(saved: dict[str, SavedStudy], arrays: dict[str, np.ndarray]) -> dict[str, Study]:
    return {name: files.decode_study(Study, each, arrays) for name, each in saved.items()}
