"""Open a saved model, study or benchmark."""

import os
from typing import Any


def load(path: str | os.PathLike[str]) -> Any:
    """The model, `Study` or `Report` that `.save(path)` wrote. It never runs code from a file.

    Args:
        path: The file.

    Raises:
        ValueError: If the file is damaged, holds none of these or comes from a newer jaxgd.
    """
    # Imported here, so that `import jaxgd` does not pay for models.
    from jaxgd._core import storage
    from jaxgd._models.additive.model import shared_fields
    from jaxgd._studies import files
    from jaxgd._studies.report import Report
    from jaxgd._studies.study import Study
    from jaxgd.boosting import BoostedModel
    from jaxgd.glm import GLM

    path = storage.local_path("path", path)
    if any(path.glob("step-*.safetensors")):
        raise ValueError(f"{path} is a folder of checkpoints. {storage.OPEN_CHECKPOINT}")
    if any(any(path.glob(f"{within}problem.safetensors")) for within in ("", "*/")):
        raise ValueError(f"{path} is a study's checkpoint. Repeat its call to get the study.")
    kinds = {model.KIND: model for model in (BoostedModel, GLM)}
    versions = {kind: model.VERSION for kind, model in kinds.items()}
    versions |= dict.fromkeys((files.STUDY, files.BENCHMARK), files.VERSION)
    kind, description, arrays = storage.read(path, versions)
    try:
        if kind not in kinds:
            saved = description["studies"]
            studies = {name: Study(**files.fields_of(x, arrays)) for name, x in saved.items()}
            return Report(studies) if kind == files.BENCHMARK else studies[""]
        shared = shared_fields(description, arrays)
        return kinds[kind]._restore(description, arrays, **shared)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise storage.DamagedFileError(
            f"{path} is damaged: it does not hold a whole {kind} ({error!r})"
        ) from None
