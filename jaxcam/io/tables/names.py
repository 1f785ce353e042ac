"""Normalizes column names for matching and for error messages."""

import re
from collections.abc import Iterable

_MAX_LISTED_CHARACTERS = 300


def normalize_name(name: str) -> str:
    """Returns the same key for "Lens Position", "lens_position" and "LensPosition"."""
    return re.sub(r"[\W_]", "", name.casefold())


def split_words(name: str) -> list[str]:
    """Splits at punctuation and at camelCase boundaries, into lowercase words."""
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())


def replace_control_characters(name: str) -> str:
    """Makes `name` safe to print within one line of a terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]", " ", name)


def format_names(names: Iterable[str]) -> str:
    """Lists `names` for an error message."""
    return replace_control_characters(", ".join(names)[:_MAX_LISTED_CHARACTERS])
