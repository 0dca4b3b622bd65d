"""A status line for planning that takes long enough to wonder about."""

import contextlib
import sys
from collections.abc import Callable, Iterator

from tqdm import tqdm

from jaxshard._collector import collector_paused

_QUIET_SECONDS = 3.0


@contextlib.contextmanager
def planning(function_name: str) -> Iterator[Callable[[str], None]]:
    with collector_paused(), status_line(function_name) as report:
        yield report


@contextlib.contextmanager
def status_line(function_name: str) -> Iterator[Callable[[str], None]]:
    """Yields a function that shows the current activity, in a terminal or a notebook only."""
    is_watched = sys.stderr is not None and (sys.stderr.isatty() or "ipykernel" in sys.modules)
    line = tqdm(
        bar_format="{desc} ({elapsed_s:.0f} s)",
        disable=not is_watched,
        delay=_QUIET_SECONDS,
        leave=False,
        miniters=1,
        mininterval=0,
    )

    def report(activity: str) -> None:
        line.set_description_str(f"jaxshard: {function_name}: {activity}", refresh=False)
        line.update()

    with line:
        yield report
