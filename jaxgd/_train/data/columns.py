"""Data sets that give a batch's rows already stacked, when they are indexed by a list.

That spares the Python work for each row. No library is imported here: a program that has such a
data set has done so already.
"""

import sys
from collections.abc import Callable

import jax
import numpy as np

from jaxgd._core.trees import PyTree

GetBatch = Callable[[list[int]], PyTree]


def getter_of(dataset: PyTree) -> GetBatch | None:
    """A function from row numbers to a tree like a row whose leaves hold them all, if any."""
    if type(dataset) in (np.ndarray, np.memmap) or isinstance(dataset, jax.Array):
        return lambda numbers: dataset[np.array(numbers)]
    # NumPy does the indexing, since PyTorch's threads would compete with those of the step.
    if _reads_as(dataset, "torch", "Tensor"):
        return lambda numbers: np.asarray(dataset)[numbers]
    if _reads_as(dataset, "torch.utils.data", "TensorDataset"):
        return lambda numbers: tuple(np.asarray(x)[numbers] for x in dataset.tensors)
    if _reads_as(dataset, "datasets", "Dataset"):
        return lambda numbers: dataset[numbers]
    if _reads_as(dataset, "torch.utils.data", "Subset") and (get := getter_of(dataset.dataset)):
        return lambda numbers: get([int(dataset.indices[number]) for number in numbers])
    return None


def _reads_as(dataset: object, module: str, name: str) -> bool:
    """Whether it is of this class, or of a subclass that has left the reading as it is."""
    known = getattr(sys.modules.get(module), name, None)
    if not (isinstance(known, type) and isinstance(dataset, known)):
        return False
    methods = "__getitem__", "__getitems__"
    return all(getattr(type(dataset), x, None) is getattr(known, x, None) for x in methods)
