"""What a family provides."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jaxgd._models.design import columns
from jaxgd._models.design.inputs import PerRow, Target
from jaxgd.families._best_constant import downhill_root
from jaxgd.families._curvature import Derivatives
from jaxgd.families._sample import Sample, mean, weighted_quantile

T = TypeVar("T")

#: What some families estimate beside the fit: a number, or the ordinal family's thresholds.
Nuisance = float | np.ndarray | jax.Array
#: A class of the response, or the name of a distribution's parameter.
Label = str | int | float
Classes = tuple[Label, ...] | None
#: `read(label, values)` gives a column with one value for each row of X, and none missing.
Reader = Callable[[str, PerRow], columns.Column]


@dataclass_transform(frozen_default=True)
def settings_only(cls: type[T]) -> type[T]:
    """Make a family an immutable value that can be passed to compiled code.

    Its numbers are inputs there, so that one program serves every quantile, say.
    """

    def flatten(family: T) -> tuple[Any, Any]:
        numbers = {name: x for name, x in vars(family).items() if not isinstance(x, str)}
        return [numbers], tuple(item for item in vars(family).items() if item[0] not in numbers)

    def unflatten(texts: tuple[tuple[str, str], ...], numbers: list[dict[str, Nuisance]]) -> T:
        family = object.__new__(cls)  # the checks of `__init__` would refuse a traced number
        vars(family).update(texts, **numbers[0])
        return family

    jax.tree_util.register_pytree_node(cls, flatten, unflatten)
    return dataclasses.dataclass(frozen=True)(cls)


class Family:
    """A loss between a response `y` and a fit `f` on the link scale.

    `nuisance` is what some families estimate beside the fit, such as the gamma
    shape; the others ignore it. Methods are JAX code or NumPy code, as their types say.
    """

    name: ClassVar[str]
    #: The loss is a negative log-likelihood, or as good as one, so that AIC means something.
    has_likelihood: ClassVar[bool] = True
    #: The curvature is unbounded or unknown, so even a gradient step is tested and may be halved.
    can_overshoot: ClassVar[bool] = True
    #: The loss may have stretches with no curvature, where the residuals set a step's length.
    can_be_straight: ClassVar[bool] = False
    #: The loss is the squared residual, so fits are linear in y.
    is_least_squares: ClassVar[bool] = False
    #: The loss has kinks, and no curvature between them.
    is_kinked: ClassVar[bool] = False
    #: Rows have no loss of their own: they are compared with one another, within any strata.
    is_coupled: ClassVar[bool] = False
    #: A constant added to the fit changes nothing, or the nuisance takes it up.
    ignores_constant: ClassVar[bool] = False
    #: The variance of y is known only up to a factor, which standard errors estimate.
    has_dispersion: ClassVar[bool] = False
    #: The fit is the logarithm of what is predicted.
    has_log_link: ClassVar[bool] = False
    #: `glm.fit` can fit it: it has one predictor, or else `derivatives`.
    suits_glm: ClassVar[bool] = True
    #: y is never negative.
    is_positive: ClassVar[bool] = False
    #: `predict` gives rows by classes.
    predicts_classes: ClassVar[bool] = False
    #: `predict` is defined: with several predictors, it is known how they make the mean.
    has_mean: ClassVar[bool] = True
    #: An offset has a place in the fit.
    takes_offset: ClassVar[bool] = True
    #: What is wrong when the loss keeps falling along a direction, if it can.
    separation: ClassVar[str | None] = None
    #: What the nuisance is called, if it is worth showing.
    nuisance_name: ClassVar[str | None] = None

    def parameters(self, classes: Classes) -> tuple[Label, ...]:
        """The names of the predictors, or none if `f` is one vector."""
        return ()

    def read(self, y: Target, read: Reader, classes: Classes) -> tuple[np.ndarray, Classes]:
        """The caller's `y` as floats, rows first, and its classes: those of a model, if given."""
        response = numbers("y", y, read)
        self.check_response(response)
        return response, None

    def balanced(self, y: np.ndarray, classes: Classes) -> np.ndarray:
        """Labels that every fold should have its share of."""
        return np.zeros(len(y))

    def fit_at(self, start: ArrayLike, offset: np.ndarray) -> np.ndarray:
        """The fit `f` of a model that has only the constant `start`."""
        return offset + np.asarray(start)

    def predict(self, f: np.ndarray, nuisance: Nuisance) -> np.ndarray:
        """What a model predicts on the scale of the response, rows first."""
        return self.inverse_link(f)

    def parameter(self, f: np.ndarray, place: int) -> np.ndarray:
        """The value in each row of one of `parameters`."""
        raise NotImplementedError

    def linked_sets(self, y: np.ndarray, share: np.ndarray) -> np.ndarray:
        """For a coupled family, a label that rows share if they are compared, however indirectly.

        It is -1 for a row whose fit has no bearing on the risk.
        """
        raise NotImplementedError

    def baseline_hazard(self, y: np.ndarray, sample: Sample, f: np.ndarray) -> np.ndarray:
        """For a coupled family, what survival curves need beside the fit."""
        raise NotImplementedError

    def describe_classes(self, classes: tuple[Label, ...]) -> str:
        """What is modelled, for a printed model."""
        return f"classes {columns.first_few(classes, 10)}"

    def settings(self) -> dict[str, Any]:
        """What a file holds of the family beside its name, as JSON."""
        return dataclasses.asdict(self)  # type: ignore[call-overload]

    @classmethod
    def from_settings(cls, **settings: Any) -> "Family":
        """The family that had these `settings` when it was saved."""
        return cls(**settings)

    @property
    def has_nuisance(self) -> bool:
        """Whether `fit_nuisance` does anything."""
        return type(self).fit_nuisance is not Family.fit_nuisance

    @property
    def has_derivatives(self) -> bool:
        """Whether `derivatives` is written by hand."""
        return type(self).derivatives is not Family.derivatives

    @property
    def is_exponential(self) -> bool:
        """Whether it gives its `information`, as an exponential family can."""
        return type(self).information is not Family.information

    @property
    def estimates_its_deviance(self) -> bool:
        """Whether the deviance depends on a shape that is estimated, and so differs among fits."""
        return False

    def derivatives(self, sample: Sample, f: np.ndarray, nuisance: Nuisance) -> Derivatives:
        """The derivatives of half of `mean_deviance`, with the nuisance refitted from a guess.

        A GLM then needs no compiled program. If a family leaves this out, JAX finds them.
        """
        raise NotImplementedError

    def half_deviance(self, sample: Sample, f: np.ndarray, nuisance: Nuisance) -> float:
        """The `risk` of `derivatives` alone, which a family may find with less work."""
        return self.derivatives(sample, f, nuisance).risk

    def information(self, f: np.ndarray, nuisance: Nuisance) -> np.ndarray:
        """For an exponential family, the expected second derivative of half a row's deviance."""
        raise NotImplementedError

    def log_likelihood(
        self,
        y: np.ndarray,
        weights: np.ndarray,
        deviance: float,
        dispersion: float,
        nuisance: Nuisance,
    ) -> float | None:
        """The sum over the rows, for a fit that has this total `deviance`."""
        return -deviance / 2 if self.has_likelihood else None

    def loss(self, y: jax.Array, f: jax.Array, nuisance: Nuisance) -> jax.Array:
        """Each row's loss, less the part that `constant` gives."""
        raise NotImplementedError

    def deviance(self, y: jax.Array, f: jax.Array, nuisance: Nuisance) -> jax.Array:
        """Each row's deviance."""
        return 2 * self.loss(y, f, nuisance)

    def risk(self, sample: Sample, f: jax.Array, nuisance: Nuisance) -> jax.Array:
        """The weighted mean of `loss`."""
        return sample.mean(self.loss(sample.y, f, nuisance))

    def mean_deviance(self, sample: Sample, f: jax.Array, nuisance: Nuisance) -> jax.Array:
        """The weighted mean of `deviance`."""
        return sample.mean(self.deviance(sample.y, f, nuisance))

    def descent(self, sample: Sample, f: jax.Array, nuisance: Nuisance) -> jax.Array:
        """What boosting fits at each step: the negative gradient of each row's loss."""
        return -jax.grad(lambda f: jnp.sum(self.loss(sample.y, f, nuisance)))(f)

    def curvature(
        self, sample: Sample, f: jax.Array, nuisance: Nuisance, descent: jax.Array, h: jax.Array
    ) -> jax.Array:
        """How fast the mean of `descent` times `h` falls as `f` moves along `h`."""
        _, change = jax.jvp(lambda f: self.descent(sample, f, nuisance), (f,), (h,))
        return -sample.mean(change * h)

    def rounded(
        self, sample: Sample, f: jax.Array, nuisance: Nuisance, width: jax.Array
    ) -> jax.Array:
        """`descent`, averaged over fits within half of `width` from `f`."""
        ends = f - width / 2, f + width / 2
        before, after = (self.loss(sample.y, end, nuisance) for end in ends)
        first, last = (self.descent(sample, end, nuisance) for end in ends)
        # The difference of a far row's losses is mostly rounding error.
        return jnp.clip(
            (before - after) / width, jnp.minimum(first, last), jnp.maximum(first, last)
        )

    def fit_nuisance(self, sample: Sample, f: jax.Array, previous: Nuisance) -> jax.Array:
        """The nuisance that suits `f`. `previous` is a positive guess."""
        return jnp.asarray(previous)

    def constant(self, sample: Sample) -> float:
        """The weighted mean of the part of the loss that depends on `y` alone."""
        return 0.0

    def excess_risk(self, risk: float, y: np.ndarray, weights: np.ndarray) -> float:
        """How much of `risk` is left to remove, as the yardstick for a fall in it.

        A likelihood that sets its own scale has ½, as a Gaussian one has for its squares.
        """
        in_units_of_y = not self.has_likelihood or (self.has_dispersion and not self.has_nuisance)
        return risk if in_units_of_y else 0.5

    def inverse_link(self, f: np.ndarray) -> np.ndarray:
        """The fit on the scale of the response."""
        return f

    def variance(self, f: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        """For AIC, if `descent` is y less a mean that bends: the mean's two derivatives in `f`."""
        return None

    def check_response(self, y: np.ndarray) -> None:
        """Refuse finite values that the family cannot have produced."""

    def sample(self, y: np.ndarray, weights: np.ndarray) -> Sample:
        """A checked response and its weights, in the form that the other methods take."""
        total = weights.sum()
        return Sample(y, weights / total, total)

    def traced(self, sample: Sample) -> "Family":
        """The family as an argument for `launch`. Ask for it afresh in each public call."""
        return self

    def given_nuisance(self) -> "Family":
        """The family for a program that is told the nuisance, and so can serve every setting."""
        return self

    def best_constant(self, sample: Sample, offset: np.ndarray) -> Any:
        """The constant that, added to `offset`, has the least risk. Needs the float64 scope."""
        residual = sample.y - offset
        guess = weighted_quantile(residual, sample.share, 0.5)
        return search_constant(self, sample, offset, guess, mean(sample, np.abs(residual - guess)))


def search_constant(
    family: Family, sample: Sample, offset: np.ndarray, guess: float, stride: float
) -> float:
    """The constant with the least risk, by a search from `guess` whose first step is `stride`."""
    data = jax.device_put((sample, offset))

    def slope(constant: float) -> float:
        if family.has_derivatives:
            return -float(family.derivatives(sample, offset + constant, 1.0).slope.sum())
        return float(sample.launch(_mean_descent, family, *data, np.float64(constant)))

    if (root := downhill_root(slope, guess, stride)) is None:
        raise ValueError(
            f"no constant minimises the {family.name} loss on this y, or its gradient is not finite"
        )
    return root


def _mean_descent(
    family: Family, sample: Sample, offset: jax.Array, constant: jax.Array
) -> jax.Array:
    f = offset + constant
    return sample.mean(family.descent(sample, f, family.fit_nuisance(sample, f, 1.0)))


def numbers(label: str, values: PerRow, read: Reader) -> np.ndarray:
    """One float64 for each row, from the caller's column `label`."""
    return columns.as_numbers(label, read(label, values)).astype(np.float64)


def risk_at(family: Family, sample: Sample, f: np.ndarray, nuisance: Nuisance = 1.0) -> float:
    """`family.risk`, for the host. Needs the float64 scope."""
    return float(sample.launch(_risk, family, sample, f, np.asarray(nuisance, float)))


def _risk(family: Family, sample: Sample, f: jax.Array, nuisance: jax.Array) -> jax.Array:
    return family.risk(sample, f, nuisance)


def refuse_rows(family: Family, y: np.ndarray, bad: np.ndarray, expected: str) -> None:
    """Raise an error that says what y must be, if any row is `bad`."""
    if bad.any():
        raise ValueError(
            f"y must be {expected} for the {family.name} family, but {np.count_nonzero(bad):,} "
            f"of {len(y):,} values are not, such as {y[bad][0]:g}"
        )
