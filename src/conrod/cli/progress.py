"""Progress on stderr, for work that turns out to be slow."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_DELAY_SECONDS = 0.7
_REDRAW_SECONDS = 0.5  # Seldom, since drawing takes processor time from whatever is being timed.


@contextmanager
def progress() -> Iterator[Callable[[str, int, int], None]]:
    """Yields a function to call with an activity, and how much of how much is done. Only a terminal sees anything."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield lambda activity, done, total: None
        return

    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    console = Console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TextColumn("{task.fields[count]}")
    bar = Progress(
        *columns,
        TimeElapsedColumn(),
        console=console,
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        disable=not console.is_interactive,
    )
    task = bar.add_task("Starting", count="")
    has_ended = threading.Event()

    def draw() -> None:
        if not has_ended.wait(_DELAY_SECONDS):
            with bar:
                while not has_ended.wait(_REDRAW_SECONDS):
                    bar.refresh()

    def report(activity: str, done: int, total: int) -> None:
        # A share that stays under 100 keeps the clock running from one activity to the next.
        bar.update(
            task, description=activity, completed=99 * done / max(total, 1), count=f"{done}/{total}" * (total > 1)
        )

    artist = threading.Thread(target=draw, daemon=True)
    try:
        artist.start()
        yield report
    finally:
        has_ended.set()
        artist.join()
