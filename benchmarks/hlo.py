"""Read the loops and kernels of a compiled program from its text."""

import dataclasses
import re

_KERNELS = ("fusion", "custom-call", "copy", "sort")
_IN_PLACE = ("parameter", "get-tuple-element", "bitcast", "scatter", "fusion", "call", "while")
_OPERATION = re.compile(r" = .*?[\])}] ([a-z][a-z-]*)\(")
_CALLED = re.compile(r"(?:calls|to_apply|body|(?:true|false)_computation)=(%[\w.-]+)")


@dataclasses.dataclass(frozen=True)
class Body:
    """One turn of a loop, without the turns of loops inside it."""

    kernels: int = 0
    open_loops: int = 0  # those inside it for which the host waits at each turn
    has_gradient: bool = False
    branches: int = 0  # for which the host waits too
    solvers: int = 0  # calls of cuSOLVER, which may wait for the host inside


class Program:
    def __init__(self, text):
        blocks = re.findall(r"^(?:ENTRY )?(%[\w.-]+) [^\n]*\{\n(.*?)^\}", text, re.M | re.S)
        self._lines = {name: lines.splitlines() for name, lines in blocks}
        self.loops = [line for line in text.splitlines() if _operation(line) == "while"]
        self.open_loops = sum(map(_is_open, self.loops))
        self.conditionals = sum(_operation(line) == "conditional" for line in text.splitlines())

    def step(self, branch=max):
        """The largest loop body that takes a gradient, and all open-ended loops in such bodies.

        Of a conditional, the longest branch counts, or with `branch=min` the shortest.
        """
        bodies = [self._body(_CALLED.search(line)[1], branch) for line in self.loops]
        steps = [body for body in bodies if body.has_gradient]
        largest = max(steps, key=lambda body: body.kernels)
        return dataclasses.replace(largest, open_loops=sum(x.open_loops for x in steps))

    def group(self, turns):
        """A turn of the largest loop that is known to take so many, or `None`."""
        loops = (line for line in self.loops if f'"known_trip_count":{{"n":"{turns}"}}' in line)
        bodies = (self._body(_CALLED.search(line)[1]) for line in loops)
        return max(bodies, key=lambda body: body.kernels, default=None)

    def waits(self):
        """The places where the host waits in a turn of a loop that takes a gradient."""
        loops = [(line, self._body(_CALLED.search(line)[1])) for line in self.loops]
        return sum(
            _is_open(line) + x.open_loops + x.branches for line, x in loops if x.has_gradient
        )

    def passes_over(self, rows, in_steps=False):
        """The operations that make an array of so many rows, other than by writing a few.

        With `in_steps`, only those in loops that scatter count, of which there must be some.
        """
        names = list(self._lines)
        if in_steps:
            bodies = (self._reached(_CALLED.search(line)[1]) for line in self.loops)
            names = {x for body in bodies if any(map(self._scatters, body)) for x in body}
            assert names
        lines = (line for name in names for line in self._lines[name])
        tall = (x for x in lines if re.search(rf" = \w+\[(\d+,)*{rows}[],]", x))
        return [name for name in map(_operation, tall) if name not in _IN_PLACE]

    def _reached(self, name):
        called = {x for line in self._lines[name] for x in re.findall(r"%[\w.-]+", line)}
        return {name}.union(*map(self._reached, called & self._lines.keys()))

    def _scatters(self, name):
        return "scatter" in map(_operation, self._lines[name])

    def _body(self, name, branch=max):
        parts = []
        for line in self._lines[name]:
            operation, called = _operation(line), _CALLED.findall(line)
            if operation in _KERNELS:
                parts.append(Body(1, 0, "transpose(jvp" in line, solvers="cusolver" in line))
            elif operation == "while":
                inside = self._body(called[0], branch).open_loops
                parts.append(Body(0, _is_open(line) + inside))
            elif operation == "conditional":
                branches = called or re.search(r"branch_computations=\{(.*?)\}", line)[1].split(
                    ", "
                )
                bodies = (self._body(x, branch) for x in branches)
                parts.append(branch(bodies, key=lambda body: body.kernels))
                parts.append(Body(branches=1))
            elif operation in ("call", "async-start", "fusion-start"):
                parts.append(self._body(called[0], branch))
        totals = (sum(getattr(x, field.name) for x in parts) for field in dataclasses.fields(Body))
        return Body(*totals)


def _operation(line):
    return (found := _OPERATION.search(line)) and found[1]


def _is_open(loop):
    return "known_trip_count" not in loop
