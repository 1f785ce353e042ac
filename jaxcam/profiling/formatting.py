"""Text output of the profiler."""

import math
import textwrap
from collections.abc import Iterable, Mapping, Sequence

from tabulate import tabulate

_SI_PREFIXES = {-2: "u", -1: "m", 0: "", 1: "k", 2: "M", 3: "G", 4: "T", 5: "P"}


def format_quantity(value: float, unit: str, separator: str = "") -> str:
    """Formats three significant digits with an SI prefix, which `separator` follows."""
    value = float(f"{value:.3g}")
    power = math.floor(math.log10(value or 1) / 3)
    power = min(max(power, min(_SI_PREFIXES)), max(_SI_PREFIXES))
    prefix = _SI_PREFIXES[power]
    return f"{value / 1000**power:.3g} {prefix}{separator if prefix else ''}{unit}"


def format_flops(count: int, uncounted: Iterable[str]) -> str:
    """`uncounted` names the primitives of unknown cost, which make `count` a lower bound."""
    flops, names = format_quantity(count, "FLOP"), ", ".join(sorted(uncounted))
    return f"at least {flops} ({names} not counted)" if names else flops


def format_settings(settings: Mapping[str, object], *prefixes: str) -> str:
    """Joins `prefixes` and each setting's `key=value` with spaces."""
    return " ".join([*prefixes, *(f"{key}={value}" for key, value in settings.items())])


def format_columns(rows: Iterable[Sequence[str]]) -> str:
    """Aligns the cells of `rows` on the left, without a header."""
    return tabulate(rows, tablefmt="plain", disable_numparse=True, preserve_whitespace=True)


def format_report(title: str, rows: Iterable[tuple[str, str]]) -> str:
    """Formats indented (label, text) `rows` under `title`."""
    return f"{title}\n{textwrap.indent(format_columns(rows), '  ')}"
