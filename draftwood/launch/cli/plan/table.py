"""Aligns a table for a terminal."""

from collections.abc import Sequence


def aligned(rows: Sequence[Sequence[str]], names: int) -> str:
    """The first `names` columns go to the left, and the others, which hold numbers, to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join((cell.ljust if at < names else cell.rjust)(widths[at]) for at, cell in enumerate(row)).rstrip()
        for row in rows
    )
