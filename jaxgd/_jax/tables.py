"""Find the inputs of a loss that it reads only by rows, and differentiate it in those rows.

JAX's gradient of a gather is as large as the table. So the loss is computed again from its jaxpr,
with a zero added to the rows of each gather, and differentiated in those zeros.
"""

import collections
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxgd._core import call
from jaxgd._core.trees import PyTree, Shaped, shapes_of
from jaxgd._jax import bodies
from jaxgd._jax.jaxprs import (
    Atom,
    ClosedJaxpr,
    JaxprEqn,
    Literal,
    Var,
    all_equations,
    array_type,
    constants_of,
    opened,
)
from jaxgd._jax.prefetch import after_prefetch
from jaxgd._jax.rewriting import Rewriter
from jaxgd._jax.row_gathers import after_reading, rows_read, taken_apart

# Each of these gives the rows of its result from the same rows of its operand.
_VIEWS = frozenset(
    "convert_element_type copy mesh_cast name reshard sharding_constraint stop_gradient".split()  # noqa: SIM905
)
_ENCLOSURES = {
    "scan": "scan or fori_loop",
    "while": "while_loop",
    "cond": "cond",
    "remat2": "jax.checkpoint",
    "custom_jvp_call": "a custom_jvp function",
    "custom_vjp_call": "a custom_vjp function",
    "shard_map": "shard_map",
}

_Site = tuple[int, ...]  # the ids of an equation and of the `jit`s around it, which may share it


class RowGradient(NamedTuple):
    """The gradient in each row that was gathered. An id equal to the table's length is no row."""

    ids: jax.Array
    values: jax.Array


class _Use(NamedTuple):
    """An equation that reads an input. `rows` is how many, if it gathers whole ones."""

    leaf: int
    site: _Site
    equation: JaxprEqn
    rows: int | None


class _Origin(NamedTuple):
    """Where a variable comes from.

    Attributes:
        leaf: The input of which it is a view, if it is one.
        is_stopped: Whether that view has passed through `stop_gradient`.
        uses: A bit for each `_Use` to which its gradient flows back.
    """

    leaf: int | None = None
    is_stopped: bool = False
    uses: int = 0


class _View(NamedTuple):
    """A table after some of `_VIEWS`, none of which has been computed yet."""

    leaf: int
    equations: tuple[JaxprEqn, ...] = ()


class TracedLoss:
    """A function from a list of arrays to `(value, aux)`, and what its jaxpr says of each array.

    Attributes:
        tables: The indices of the arrays whose gradient comes only through gathers of whole rows.
    """

    def __init__(self, loss: Callable[[list[jax.Array]], PyTree], leaves: Sequence[Shaped]) -> None:
        self._shapes = shapes_of(list(leaves))
        inlined, this = self._read(loss), call.current()
        # `stage` looks for stale bodies in what it has traced, where these will no longer be.
        if this is not None and bodies.were_traced_before(inlined, (), this):
            this.traces_afresh = True
            with bodies.context(this, afresh=True):
                self._read(loss)
        self.tables = [i for i in range(len(leaves)) if self.obstacle(i) is None]

    def obstacle(self, leaf: int) -> str | None:
        """Why an array is no table, in words that follow "the loss"; `None` if it is one."""
        uses = self._trained[leaf]
        if not uses:
            return "has no gradient in it"
        for use in uses:
            if use.rows is None:
                return _words_for(use.equation)
            if array_type(use.equation.outvars[0]).sharding.mesh.explicit_axes:
                return "gathers from it on a mesh's explicit axes, without out_sharding"
        if all(use.equation.primitive.name == "slice" for use in uses):
            return "reads the same rows of it for every batch"
        return None

    def whole_read(self, table: int) -> str | None:
        """The name of an operation that reads all of a table, though it gives it no gradient."""
        names = (
            x.equation.primitive.name for x in self._uses if x.leaf == table and x.rows is None
        )
        return next(names, None)

    def gathers_like(self, leaf: int) -> bool:
        """Whether the loss gathers, at any depth, from an array of this one's shape."""
        return any(
            x.primitive.name in ("gather", "dynamic_slice")
            and array_type(x.invars[0]).shape == self._shapes[leaf].shape
            for x in all_equations(self._closed.jaxpr)
        )

    def differentiate(
        self, leaves: Sequence[jax.Array], tables: Collection[int]
    ) -> tuple[PyTree, list[jax.Array | None], dict[int, RowGradient]]:
        """`(value, aux)`, the gradient in all but some `tables`, and that in the rows of those."""
        zeros = {
            use.site: jnp.zeros((use.rows, *leaves[i].shape[1:]), leaves[i].dtype)
            for i in tables
            for use in self._trained[i]
        }

        def evaluate(dense: list[jax.Array | None], offsets: list[jax.Array]) -> PyTree:
            evaluator = _Evaluator(leaves, dict(zip(zeros, offsets, strict=True)))
            inputs = [_View(i) if x is None else x for i, x in enumerate(dense)]
            outputs = map(evaluator.whole, evaluator.evaluate(self._closed, inputs, ()))
            value, aux = jax.tree.unflatten(self._out_structure, map(jnp.asarray, outputs))
            ids = {i: evaluator.ids_of(i, [x.site for x in self._trained[i]]) for i in tables}
            return value, (aux, ids)

        dense = [None if i in tables else x for i, x in enumerate(leaves)]
        gradient = jax.value_and_grad(evaluate, (0, 1), has_aux=True)
        (value, (aux, ids)), (dense_grads, grads) = gradient(dense, list(zeros.values()))
        by_site = dict(zip(zeros, grads, strict=True))
        rows = {
            i: RowGradient(ids[i], jnp.concatenate([by_site[x.site] for x in self._trained[i]]))
            for i in tables
        }
        return (value, aux), dense_grads, rows

    def _read(self, loss: Callable[[list[jax.Array]], PyTree]) -> list[ClosedJaxpr]:
        """Trace `loss` and list the uses of its inputs. Returns the bodies that it entered."""
        self._closed, shape = jax.make_jaxpr(lambda x: loss(x), return_shape=True)(self._shapes)
        self._out_structure = jax.tree.structure(shape)
        self._uses: list[_Use] = []
        self._entered: list[ClosedJaxpr] = []
        inputs = [_Origin(i if x.ndim and x.size else None) for i, x in enumerate(self._shapes)]
        value = self._follow(self._closed, inputs, ())[0]
        self._trained: dict[int, list[_Use]] = collections.defaultdict(list)
        for number, use in enumerate(self._uses):
            if value.uses >> number & 1:
                self._trained[use.leaf].append(use)
        return self._entered

    def _follow(self, closed: ClosedJaxpr, inputs: list[_Origin], around: _Site) -> list[_Origin]:
        jaxpr = opened(closed)
        origins = dict(zip(jaxpr.invars, inputs, strict=True))

        def origin(atom: Atom) -> _Origin:
            return _Origin() if isinstance(atom, Literal) else origins.get(atom, _Origin())

        for equation in jaxpr.eqns:
            results = self._results(equation, list(map(origin, equation.invars)), around)
            origins.update(zip(equation.outvars, results, strict=True))
        return list(map(origin, jaxpr.outvars))

    def _results(self, equation: JaxprEqn, operands: list[_Origin], around: _Site) -> list[_Origin]:
        name, site = equation.primitive.name, (*around, id(equation))
        if name == "jit" and any(x.leaf is not None for x in operands):
            self._entered.append(equation.params["jaxpr"])
            return self._follow(equation.params["jaxpr"], operands, site)
        stops = name == "stop_gradient"
        if _is_view(equation) and operands[0].leaf is not None:
            return [operands[0]._replace(is_stopped=operands[0].is_stopped or stops)]
        uses = 0
        for index, x in enumerate(operands):
            uses |= x.uses
            if x.leaf is not None:
                uses |= (not x.is_stopped) << len(self._uses)
                self._uses.append(_Use(x.leaf, site, equation, rows_read(equation, index)))
        return [_Origin(uses=uses if _is_inexact(x) and not stops else 0) for x in equation.outvars]


class _Evaluator:
    """Computes a jaxpr whose tables come as `_View`s, adding an offset to some of their rows."""

    def __init__(self, leaves: Sequence[jax.Array], offsets: dict[_Site, jax.Array]) -> None:
        self._leaves, self._offsets = leaves, offsets
        self._ids: dict[_Site, jax.Array] = {}
        self._fetched: dict[int, list[jax.Array]] = collections.defaultdict(list)

    def evaluate(
        self, closed: ClosedJaxpr, inputs: Sequence[jax.Array | _View], around: _Site
    ) -> list[jax.Array | _View]:
        """The outputs of a jaxpr."""
        jaxpr = opened(closed)
        values: dict[Var, PyTree] = dict(zip(jaxpr.invars, inputs, strict=True))
        values.update(zip(jaxpr.constvars, constants_of(closed), strict=True))

        def read(atom: Atom) -> jax.Array | _View:
            return atom.val if isinstance(atom, Literal) else values[atom]

        for equation in jaxpr.eqns:
            results = self._results(equation, list(map(read, equation.invars)), around)
            values.update(zip(equation.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def whole(self, x: jax.Array | _View) -> jax.Array:
        """The array that a value stands for."""
        if not isinstance(x, _View):
            return x
        array = self._leaves[x.leaf]
        for equation in x.equations:
            (array,) = Rewriter().unchanged(equation, [array])
        return array

    def ids_of(self, table: int, sites: list[_Site]) -> jax.Array:
        """The rows that these sites read, made to depend on every gather from the table.

        XLA writes a table in place only if each read of it is an ancestor of the write.
        """
        ids = jnp.concatenate([self._ids[x] for x in sites])
        firsts = jnp.concatenate([x.ravel()[:1] for x in self._fetched[table]])
        return after_reading(ids, firsts)

    def _results(
        self, equation: JaxprEqn, operands: list[jax.Array | _View], around: _Site
    ) -> Sequence[jax.Array | _View]:
        site = (*around, id(equation))
        for index, x in enumerate(operands):
            if not isinstance(x, _View):
                continue
            if equation.primitive.name == "jit":
                return self.evaluate(equation.params["jaxpr"], operands, site)
            if _is_view(equation):
                return [_View(x.leaf, (*x.equations, equation))]
            if rows_read(equation, index) is not None:
                others = [self.whole(y) for i, y in enumerate(operands) if i != index]
                return [self._gathered(equation, x, list(map(jnp.asarray, others)), site)]
        return Rewriter().unchanged(equation, list(map(self.whole, operands)))

    def _gathered(
        self, equation: JaxprEqn, view: _View, others: list[jax.Array], site: _Site
    ) -> jax.Array:
        table = self._leaves[view.leaf]
        source, counts, finish = taken_apart(equation, others, len(table))
        # XLA would make a slice of a single row's gather, and repeat it wherever it is used.
        fetched = after_prefetch(table, jnp.pad(source, (0, len(source) == 1)))
        rows = table.at[fetched].get(mode="promise_in_bounds", wrap_negative_indices=False)
        self._fetched[view.leaf].append(rows)
        rows = rows[: len(source)]
        if site in self._offsets:
            rows += self._offsets[site]
            self._ids[site] = jnp.where(counts, source, len(table))
        for step in view.equations:
            rows = rows.astype(array_type(step.outvars[0]).dtype)
            rows = lax.stop_gradient(rows) if step.primitive.name == "stop_gradient" else rows
        return finish(rows)


def _is_inexact(variable: Var) -> bool:
    return hasattr(variable.aval, "dtype") and jnp.issubdtype(variable.aval.dtype, jnp.inexact)


def _is_view(equation: JaxprEqn) -> bool:
    return equation.primitive.name in _VIEWS and _is_inexact(equation.outvars[0])


def _words_for(equation: JaxprEqn) -> str:
    name = equation.primitive.name
    if name in _ENCLOSURES:
        return (
            f"reads it inside {_ENCLOSURES[name]}; gather the rows outside that, and pass them in"
        )
    if name in ("gather", "dynamic_slice", "slice"):
        return "reads a part of it that is not single whole rows; gather those first, and then cut"
    if name in ("dot_general", "transpose"):
        return "multiplies or transposes all of it, as tied weights and one-hot ids do"
    return f"computes with all of it (in `{name}`); scale or penalise the gathered rows instead"
