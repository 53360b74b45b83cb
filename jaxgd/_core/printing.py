"""Text and tables for people to read."""

import textwrap
from collections.abc import Sequence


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
