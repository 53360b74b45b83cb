"""The table that printing a model shows."""

from collections.abc import Sequence

from jaxgd._core.printing import table

INTERCEPT = "(intercept)"
SUMMARY_ROWS = 20


def summary(headline: str, rows: Sequence[Sequence[str]], used: int, candidates: int) -> str:
    """A headline over a table, which shows `SUMMARY_ROWS` at most of the `used` terms."""
    lines = [headline, *table(rows)]
    if used > SUMMARY_ROWS:
        lines.append(f"  ... and {used - SUMMARY_ROWS:,} more")
    if used < candidates:
        lines.append(f"  {candidates - used:,} of {candidates:,} not selected")
    return "\n".join(lines)
