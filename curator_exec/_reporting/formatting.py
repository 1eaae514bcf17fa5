"""Formats figures and users' text for people."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

# Control characters, line separators, what reorders text on the screen, and what UTF-8 cannot encode.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str, keep: str = "") -> str:
    """`text` with escapes in place of the characters that a terminal would act on, except those in `keep`."""
    return _UNSAFE.sub(lambda found: found[0] if found[0] in keep else ascii(found[0])[1:-1], text)


def _columns(text: str) -> int:
    if text.isascii():  # Most runs then need not import rich.
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def clip(text: str, width: int) -> str:
    """`text` in at most `width` columns."""
    if _columns(text) <= width:
        return text
    from rich.cells import set_cell_size

    return set_cell_size(text, max(width - 3, 0)) + "..."[:width]


def finite(amount: Any) -> float | None:
    """What a stage counted, which may be NumPy's or a `Decimal`, as a plain number. None if it is not one."""
    try:
        value = float(amount)
    except (TypeError, ValueError, OverflowError):
        return None
    if not math.isfinite(value):
        return None
    return int(amount) if value.is_integer() else value


def number(amount: Any) -> str:
    """A count in full, and a fraction to a few digits."""
    if (value := finite(amount)) is None:
        return str(amount)
    if abs(value) < 1e21 and (isinstance(value, int) or abs(value) >= 1000):
        return f"{round(value):,}"
    return f"{value:.4g}"


def percent(share: float) -> str:
    """A share in whole percent. It is "0%" or "100%" only if it is exactly that."""
    return "<1%" if 0 < share < 0.01 else ">99%" if 0.99 < share < 1 else f"{share:.0%}"


def rate(value: float) -> str:
    """A rate to two or three digits."""
    for suffix in ("", "k", "M", "G"):
        if value < 999.5 or suffix == "G":
            break
        value /= 1000
    return f"{value:.0f}{suffix}" if value >= 9.95 else f"{value:.2g}{suffix}"


def duration(seconds: float) -> str:
    """A time in its one or two largest units."""
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 59.5:
        return f"{seconds:.{int(seconds < 9.95)}f} s"
    if (whole := round(seconds)) < 3600:
        return f"{whole // 60}m {whole % 60:02}s"
    return f"{whole // 3600:,}h {whole // 60 % 60:02}m"


def size(count: float) -> str:
    """Bytes, in the binary units that `Resources(memory_gb=...)` uses."""
    if not count:
        return "-"
    return f"{count / 2**20:.0f} MB" if count < 1000 * 2**20 else f"{count / 2**30:.1f} GB"


def counted(count: int, noun: str) -> str:
    """A count with its noun."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def spread(workers_per_node: Mapping[str, int]) -> str:
    """Workers by node: "4+2", or a range where the nodes are many."""
    counts = sorted(workers_per_node.values(), reverse=True)
    if len(counts) <= 4:
        return "+".join(map(str, counts)) or "-"
    each = counts[0] if counts[0] == counts[-1] else f"{counts[-1]}-{counts[0]}"
    return f"{each} on {len(counts)} nodes"


def largest(counts: Mapping[str, Any], most: int) -> str:
    """The largest of some named amounts."""
    ranked = sorted(counts.items(), key=lambda item: (-(finite(item[1]) or 0), item[0]))
    listed = [f"{clip(printable(name), 60)} {printable(number(amount))}" for name, amount in ranked[:most]]
    return ", ".join(listed) + (f" and {len(ranked) - most:,} more" if len(ranked) > most else "")


def grid(rows: Sequence[Sequence[str]], left: Collection[int] = (0,)) -> list[str]:
    """Lines with the cells in columns, aligned to the right except for those in `left`."""
    widths = [max(map(_columns, column)) for column in zip(*rows, strict=True)]

    def padded(position: int, cell: str) -> str:
        gap = " " * (widths[position] - _columns(cell))
        return cell + gap if position in left else gap + cell

    return ["  ".join(padded(*cell) for cell in enumerate(row)).rstrip() for row in rows]
