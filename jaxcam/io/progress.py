"""Progress bars."""

from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


def create_progress_bar(
    total: int,
    unit: str,
    *,
    enabled: bool = True,
    iterable: Iterable | None = None,
    description: str = "",
) -> Any:  # noqa: ANN401
    """Returns a tqdm bar that is drawn only on a terminal, and is erased when it closes.

    Args:
        total: The expected item count.
        unit: The name of an item.
        enabled: If false, the bar is never drawn.
        iterable: If given, iterating over the bar yields its items and counts them.
        description: The label before the bar.
    """
    return tqdm(
        iterable, description, total, unit=unit, leave=False, disable=None if enabled else True
    )
