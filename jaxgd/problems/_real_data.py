"""Real data that comes with jaxgd or with Matplotlib. `data/README.md` gives the sources."""

import collections
import lzma
import re
from pathlib import Path

import numpy as np

from jaxgd.problems._data import Arrays

_FOLDER = Path(__file__).parent / "data"
CANVAS = 15  # the side of the image on which a digit is drawn


def _novel() -> str:
    return lzma.decompress((_FOLDER / "pride-and-prejudice.txt.xz").read_bytes()).decode()


def _shuffled(*arrays: np.ndarray) -> Arrays:
    order = np.random.RandomState(0).permutation(len(arrays[0]))
    return tuple(x[order] for x in arrays)


def _standardised(x: np.ndarray) -> np.ndarray:
    return (x - x.mean(axis=0)) / x.std(axis=0)


def characters(length: int) -> Arrays:
    """The novel in shuffled rows of `length` characters, which are numbered from 0."""
    codes = np.unique(np.frombuffer(_novel().encode(), np.uint8), return_inverse=True)[1]
    return _shuffled(codes[: len(codes) // length * length].reshape(-1, length))


def phrases(length: int, vocabulary: int) -> Arrays:
    """Runs of `length` words or stops of the novel. The rarest words share the last number."""
    words = re.findall(r"[a-z]+|[.,;!?]", _novel().lower())
    common = collections.Counter(words).most_common(vocabulary - 1)
    numbers = {word: number for number, (word, _) in enumerate(common)}
    codes = np.array([numbers.get(word, vocabulary - 1) for word in words])
    # Whole passages are shuffled, so that no held-out run overlaps one that is trained on.
    (passages,) = _shuffled(codes[: len(codes) // 128 * 128].reshape(-1, 128))
    runs = np.lib.stride_tricks.sliding_window_view(passages, length, axis=1)
    return (runs.reshape(-1, length),)


def moved_digits(copies: int) -> Arrays:
    """Handwritten digits and their labels. Each is turned, scaled and moved in `copies` ways.

    A digit's copies are adjacent, so a split at a multiple of `copies` keeps them on one side.
    """
    from scipy.ndimage import map_coordinates  # slow to import

    (table,) = _shuffled(np.loadtxt(_FOLDER / "digits.csv.xz", delimiter=","))
    random, digit = np.random.RandomState(1), np.repeat(np.arange(len(table)), copies)
    # As complex numbers, points are turned and scaled by one product.
    rows, columns = np.mgrid[:CANVAS, :CANVAS] - (CANVAS - 1) / 2
    down, right, angle, zoom = random.uniform(-1, 1, (4, len(digit), 1, 1))
    places = (rows + 2 * down + 1j * (columns + 2 * right)) * np.exp(0.5j * angle + 0.2 * zoom)
    places = 0.8 * places + 3.5 * (1 + 1j)
    coordinates = np.broadcast_arrays(digit[:, None, None], places.real, places.imag)
    originals = table[:, :-1].reshape(-1, 8, 8) / 8
    images = map_coordinates(originals, coordinates, order=1, mode="grid-constant")
    return images[..., None], table[digit, -1].astype(int)


def patients() -> Arrays:
    """Ten measurements of each of 442 people with diabetes, and its progress after a year."""
    table = _standardised(np.loadtxt(_FOLDER / "diabetes.csv.xz", delimiter=","))
    return _shuffled(table[:, :-1], table[:, -1])


def elevations() -> Arrays:
    """The row, column and standardised height of each point of a map of Tennessee's hills."""
    from matplotlib.cbook import get_sample_data  # slow to import

    with np.load(get_sample_data("jacksboro_fault_dem.npz", asfileobj=False)) as file:
        heights = file["elevation"]
    rows, columns = np.indices(heights.shape).reshape(2, -1)
    return _shuffled(rows, columns, _standardised(heights.ravel()))


def pixels() -> Arrays:
    """The place, from -1 to 1, and the standardised colour of each pixel of a photograph."""
    from matplotlib.cbook import get_sample_data  # slow to import
    from matplotlib.image import imread

    photograph = imread(get_sample_data("grace_hopper.jpg", asfileobj=False))
    places = np.indices(photograph.shape[:2]).reshape(2, -1).T / photograph.shape[:2]
    return _shuffled(2 * places - 1, _standardised(photograph.reshape(-1, 3)))
