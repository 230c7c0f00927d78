"""Numbers as people say them."""

from __future__ import annotations

from muster.cluster.results import count as count
from muster.model import Resources
from muster.status import Usage

BYTE_RESOURCES = ("memory", "object_store_memory")
_FIRST = ("CPU", "GPU", *BYTE_RESOURCES)


def number(value: float) -> str:
    return f"{value:,.{4 if abs(value) < 1 else 2}f}".rstrip("0").rstrip(".")


def size(byte_count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if byte_count < 1024 or unit == "TiB":
            break
        byte_count /= 1024
    return f"{byte_count:.{0 if byte_count >= 100 else 1}f}".removesuffix(".0") + f" {unit}"


def duration(seconds: float) -> str:
    minutes, rest = divmod(max(round(seconds), 0), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d {hours}h"
    if hours:
        return f"{hours}h {minutes:02}m"
    if minutes:
        return f"{minutes}m" if minutes >= 10 or not rest else f"{minutes}m {rest:02}s"
    return f"{rest}s"


def money(dollars: float | None) -> str:
    if dollars is None:
        return "unknown"
    return f"${dollars:.3f}" if 0.0005 <= dollars < 0.1 else f"${dollars:,.2f}"


def hourly(dollars: float | None) -> str:
    return "unknown" if dollars is None else f"{money(dollars)}/h"


def amount(resource: str, value: float) -> str:
    return size(value) if resource in BYTE_RESOURCES else number(value)


def resource_order(name: str) -> tuple[int, str]:
    return (_FIRST.index(name) if name in _FIRST else len(_FIRST), name)


def shape(resources: Resources) -> str:
    """Describe resources, as in "4 CPU, 1 GPU, 16 GiB memory"."""
    names = sorted(resources, key=resource_order)
    return ", ".join(f"{amount(name, resources[name])} {name}" for name in names) or "no resources"


def usage(resource: str, value: Usage) -> str:
    """Describe usage, as in "3/8", or "1.5/16 GiB"."""
    if resource not in BYTE_RESOURCES:
        return f"{number(value.used)}/{number(value.total)}"
    used, total = size(value.used), size(value.total)
    same_unit = not value.used or used.split()[1] == total.split()[1]
    return f"{used.split()[0] if same_unit else used}/{total}"


def is_internal(resource: str) -> bool:
    """Say whether this is the resource that every node has under its own address."""
    return resource.startswith("node:")
