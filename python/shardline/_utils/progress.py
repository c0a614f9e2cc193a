"""A progress bar that appears only for slow operations."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

ProgressCallback = Callable[[int, int], None]

_DELAY_SECONDS = 2


class _ProgressBar(tqdm):  # type: ignore[type-arg]
    monitor_interval = 0  # Otherwise tqdm starts a monitor thread that never exits.


@contextmanager
def show_progress(title: str, *, enabled: bool = True) -> Iterator[ProgressCallback]:
    """A context that shows a progress bar on stderr.

    Args:
        title: The text in front of the bar.
        enabled: If False, nothing is printed.

    Yields:
        A callback that takes the completed and the total byte count.
    """
    with _ProgressBar(
        desc=title, unit="B", unit_scale=True, delay=_DELAY_SECONDS, disable=not enabled
    ) as bar:

        def update_progress(completed_bytes: int, total_bytes: int) -> None:
            bar.total = total_bytes
            bar.update(completed_bytes - bar.n)

        yield update_progress
