"""Open a saved model."""

import os
from pathlib import Path
from typing import Any


def load(path: str | os.PathLike[str]) -> Any:
    """The model that `model.save(path)` wrote. Opening a file never runs code from it.

    Args:
        path: The file.

    Raises:
        ValueError: If the file is damaged, holds no model or comes from a newer jaxgd.
    """
    # Imported here, so that `import jaxgd` does not pay for models.
    from jaxgd._core import storage
    from jaxgd._model.model import shared_fields
    from jaxgd.boosting import BoostedModel
    from jaxgd.glm import GLM

    if any(Path(path).glob("step-*.safetensors")):
        raise ValueError(f"{path} is a folder of checkpoints. {storage.OPEN_CHECKPOINT}")
    kinds = {model.KIND: model for model in (BoostedModel, GLM)}
    versions = {kind: model.VERSION for kind, model in kinds.items()}
    kind, description, arrays = storage.read(path, versions)
    try:
        shared = shared_fields(description, arrays)
        return kinds[kind]._restore(description, arrays, **shared)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise storage.DamagedFileError(
            f"{path} is damaged: it does not hold a whole {kind} ({error!r})"
        ) from None
