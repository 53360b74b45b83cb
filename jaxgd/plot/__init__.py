"""Pictures of runs, studies and models.

Each function draws on `ax=` or on a new figure, returns the axes or the animation, and never calls
`show`. Names that you pass are shown as written: `$` and a leading `_` are not markup.
"""

from jaxgd.plot._curve import curve
from jaxgd.plot._curves import history, params
from jaxgd.plot._effects import effects
from jaxgd.plot._fits import fits
from jaxgd.plot._paths import coef_path
from jaxgd.plot._profile import profile
from jaxgd.plot._selection import importance, selection
from jaxgd.plot._study import study
from jaxgd.plot._surface import animate, contour

__all__ = [
    "animate",
    "coef_path",
    "contour",
    "curve",
    "effects",
    "fits",
    "history",
    "importance",
    "params",
    "profile",
    "selection",
    "study",
]
