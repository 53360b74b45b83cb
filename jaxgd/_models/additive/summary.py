"""The table that printing a model shows."""

import textwrap
from collections.abc import Sequence

INTERCEPT = "(intercept)"
SUMMARY_ROWS = 20


class Text(str):
    """A string that shows as it prints, so that a prompt or a notebook needs no `print`."""

    @classmethod
    def of(cls, *lines: str, note: str = "") -> "Text":
        """These lines, and under them the `note`, wrapped and indented."""
        wrapped = textwrap.wrap(note, 96, initial_indent="  ", subsequent_indent="  ")
        return cls("\n".join([*lines, *wrapped]))

    def __repr__(self) -> str:
        return str.__str__(self)


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Indented lines, with the names to the left and the figures to the right of their columns."""
    widths, lines = [max(map(len, cells)) for cells in zip(*rows, strict=True)], []
    for name, *cells in rows:
        figures = (cell.rjust(width) for cell, width in zip(cells, widths[1:], strict=True))
        lines.append("  ".join(["", name.ljust(widths[0]), *figures]).rstrip())
    return lines


def summary(headline: str, rows: Sequence[Sequence[str]], used: int, candidates: int) -> str:
    """A headline over a table, which shows `SUMMARY_ROWS` at most of the `used` terms."""
    lines = [headline, *table(rows)]
    if used > SUMMARY_ROWS:
        lines.append(f"  ... and {used - SUMMARY_ROWS:,} more")
    if used < candidates:
        lines.append(f"  {candidates - used:,} of {candidates:,} not selected")
    return "\n".join(lines)
