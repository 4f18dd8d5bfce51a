"""Warnings, status lines and progress bars. Nothing else in the library writes to the terminal."""

import builtins
import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


def warn(message: str) -> None:
    """Log a warning on the logger `tasnir_a2d2`, which prints to standard error by default."""
    logging.getLogger("tasnir_a2d2").warning(message)


def status(message: str) -> None:
    """Tell the user on standard error what a long command is doing."""
    print(message, file=sys.stderr, flush=True)


@contextmanager
def progress_bar(
    title: str, total: int, done: int = 0, *, shown: bool = True
) -> Iterator[Callable[[int], None]]:
    """Show a progress bar on standard error, if that is a terminal or a notebook.

    Args:
        title: The text before the bar.
        total: The number of steps.
        done: The number of steps that are already finished.
        shown: False hides the bar, for work that is too short to need one.

    Yields:
        The function that advances the bar by a number of steps.
    """
    if not (shown and (sys.stderr.isatty() or hasattr(builtins, "__IPYTHON__"))):
        yield lambda steps: None
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as bar:
        task = bar.add_task(title, total=total, completed=done)
        yield lambda steps: bar.advance(task, steps)
