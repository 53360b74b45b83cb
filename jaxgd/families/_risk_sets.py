"""The rows that are at risk at each event, and sums over them in compiled code and on the host."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from scipy.linalg import lapack

from jaxgd._jax.products import sum_by_cell
from jaxgd.families._curvature import Curvature


class EfronTies(NamedTuple):
    """By Efron's rule, the events that an event ties with are in its risk set only in part.

    Attributes:
        fraction: The share of each of them that has left.
        after: One past the last tied event; the number of rows, if that ends the stratum.
    """

    fraction: np.ndarray
    after: np.ndarray


class Survival(NamedTuple):
    """Rows in order of stratum and time, with the events first among equal times.

    An event's risk set runs from the place `first` to the end of its stratum. In compiled code the
    arrays are JAX's.

    Attributes:
        order: The rows in that order. The other fields follow it, all but `event` and `place`.
        event, place: For each row of X, whether it had an event, and where it is in `order`.
        mass: The share of the weight that an event has, or 0. Efron's tied events have their mean.
        efron: `None` for Breslow's rule.
        stratum: Counted from 0, or `None` if there are no strata.
    """

    event: np.ndarray
    place: np.ndarray
    order: np.ndarray
    mass: np.ndarray
    first: np.ndarray
    efron: EfronTies | None
    stratum: np.ndarray | None


def arrange(y: np.ndarray, share: np.ndarray, efron: bool) -> Survival:
    """Sort the rows into risk sets. `y` has the columns time, event and perhaps stratum."""
    rows, is_event, has_strata = len(y), (y[:, 1] > 0) & (share > 0), y.shape[1] > 2
    stratum = y[:, 2].astype(np.int64) if has_strata else np.zeros(rows, np.int64)
    order = np.lexsort((~is_event, y[:, 0], stratum))
    time, stratum, is_event = y[order, 0], stratum[order], is_event[order]
    begins_group = np.append(True, (time[1:] != time[:-1]) | (stratum[1:] != stratum[:-1]))
    group = np.cumsum(begins_group) - 1  # of rows with one time and stratum
    first, mass = np.flatnonzero(begins_group)[group], share[order] * is_event
    place = np.empty(rows, np.int64)
    place[order] = np.arange(rows)
    ties = None
    if efron:
        tied = np.maximum(np.bincount(group, is_event), 1).astype(np.int64)[group]
        mass = np.bincount(group, mass)[group] / tied * is_event
        after = first + tied
        after[np.append(stratum, -1)[after] != stratum] = rows
        ties = EfronTies(fraction=(np.arange(rows) - first) / tied * is_event, after=after)
    return Survival(
        event=y[:, 1],
        place=place,
        order=order,
        mass=mass,
        first=first,
        efron=ties,
        stratum=np.cumsum(np.diff(stratum, prepend=stratum[0]) != 0) if has_strata else None,
    )


def at_risk(y: Survival, share: jax.Array, f: jax.Array) -> tuple[jax.Array, jax.Array]:
    """In order: `f` shifted so that it cannot overflow, and the hazard at risk at each event."""
    share = share[y.order]
    f = jnp.where(share > 0, f[y.order], -jnp.inf)
    top = jnp.max(f)
    if y.stratum is not None:
        top = jax.ops.segment_max(f, y.stratum, len(f), indices_are_sorted=True)[y.stratum]
    log_hazard = jnp.where(share > 0, f - lax.stop_gradient(top), 0)
    later = running_sum(share * jnp.exp(log_hazard), y.stratum, reverse=True)
    total = later[y.first]
    if y.efron is not None:
        total = (1 - y.efron.fraction) * total + y.efron.fraction * jnp.append(later, 0)[
            y.efron.after
        ]
    return log_hazard, jnp.where(y.mass > 0, total, 1)


def exposure(y: Survival, jumps: jax.Array) -> jax.Array:
    """In order: the sum of `jumps` over the risk sets that each row is in."""
    places, first = len(jumps) + 1, jnp.asarray(y.first)
    if y.efron is None:
        entering = sum_by_cell(jumps, first, places)
    else:
        entering = sum_by_cell(jumps * (1 - y.efron.fraction), first, places)
        entering += sum_by_cell(jumps * y.efron.fraction, jnp.asarray(y.efron.after), places)
    return running_sum(entering[:-1], y.stratum, reverse=False)


def running_sum(values: jax.Array, stratum: np.ndarray | None, reverse: bool) -> jax.Array:
    """The cumulative sum of `values`, which starts again in each stratum.

    It is made by doubling, since differences of one long sum would lose the small ones.
    """
    if stratum is None:
        return lax.cumsum(values, reverse=reverse)

    labels = jnp.asarray(stratum)

    def double(k: jax.Array, sums: jax.Array) -> jax.Array:
        other = jnp.arange(len(sums)) + (1 << k) * (1 if reverse else -1)
        within = jnp.clip(other, 0, len(sums) - 1)
        return sums + jnp.where((other == within) & (labels[within] == labels), sums[within], 0)

    return lax.fori_loop(0, (len(values) - 1).bit_length(), double, values)


class RiskSets(Curvature):
    """The same sums on the host, with the Hessian of the partial likelihood.

    Each sum is kept in units of its largest hazard, so none overflows or underflows. From one row
    to the next it is then multiplied by a ratio and added to, which LAPACK does as a banded solve.

    Attributes:
        log_total: In order, the log of the hazard at risk, at each event.
    """

    def __init__(self, y: Survival, share: np.ndarray, f: np.ndarray) -> None:
        self._y, counted = y, share[y.order] > 0
        logs = np.log(np.where(counted, share[y.order], 1)) + f[y.order]
        logs[~counted] = logs[counted].min()
        lift = 0 if y.stratum is None else y.stratum * (np.ptp(logs) + 1)
        unit = np.maximum.accumulate((logs - lift)[::-1])[::-1] + lift
        self._hazard = counted * np.exp(logs - unit)
        joined = True if y.stratum is None else np.diff(y.stratum) == 0
        self._band = np.zeros((2, len(f)), order="F")
        self._band[0, 1:] = -np.exp(np.where(joined, np.diff(unit), -np.inf))
        if y.efron is not None:
            self._late = y.efron.fraction * np.exp(
                np.append(unit, -np.inf)[y.efron.after] - unit[y.first]
            )
        self._total = np.where(y.mass > 0, self._sums(self._hazard), 1)
        self.log_total = np.log(self._total) + unit[y.first]
        self.diagonal = (self._hazard * self._spread(y.mass / self._total))[y.place]

    def _running(self, values: np.ndarray, direction: str) -> np.ndarray:
        """Cumulative sums in each stratum, from its end if `direction` is "N", else its start."""
        columns = values.reshape(-1, values.shape[-1]).T
        return lapack.dtbtrs(self._band, columns, "U", direction, "U")[0].T.reshape(values.shape)

    def _sums(self, values: np.ndarray) -> np.ndarray:
        """The sum of `values` over each risk set."""
        y, later = self._y, self._running(values, "N")
        if y.efron is None:
            return later.take(y.first, -1)
        beyond = later.take(y.efron.after, -1, mode="clip")
        return (1 - y.efron.fraction) * later.take(y.first, -1) + self._late * beyond

    def _spread(self, jumps: np.ndarray) -> np.ndarray:
        """The transpose of `_sums`."""
        y, rows = self._y, jumps.shape[-1]

        def entering(own: np.ndarray) -> np.ndarray:
            if y.efron is None:
                return np.bincount(y.first, own, rows)
            late = np.bincount(y.efron.after, self._late * own, rows + 1)[:rows]
            return np.bincount(y.first, (1 - y.efron.fraction) * own, rows) + late

        stacked = np.array([entering(own) for own in jumps.reshape(-1, rows)])
        return self._running(stacked.reshape(jumps.shape), "T")

    def times(self, moves: np.ndarray) -> np.ndarray:
        y = self._y
        means = self._sums(self._hazard * moves.take(y.order, -1)) / self._total
        taken = self._hazard * self._spread(means * (y.mass / self._total))
        return self.diagonal * moves - taken.take(y.place, -1)
