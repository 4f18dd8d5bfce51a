"""`ta.browse`, which serves a web page for finding and inspecting frames."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from devkit.core.dataset import Dataset, as_dataset, require_frames
from devkit.errors import RequestError
from devkit.reporting import status
from devkit.workers import require_workers
from tasnir_a2d2.browser.answers import Answers
from tasnir_a2d2.browser.server import Browser
from tasnir_a2d2.checks.findings import CheckReport

if TYPE_CHECKING:
    from tasnir_a2d2.scoring.predictions import PredictionsLike, TaskOptions


def browse(
    dataset: Dataset,
    *,
    port: int = 0,
    open: bool = True,
    wait: bool = True,
    predictions: "PredictionsLike | None" = None,
    task: str | None = None,
    export: str | Path | None = None,
    report: CheckReport | str | Path | None = None,
    workers: int | None = None,
    **options: "Unpack[TaskOptions]",
) -> Browser:
    """Serve a web page that filters the frames and shows them with their annotations.

    The server only reads. It listens on 127.0.0.1, and answers only requests that have its token.

    Args:
        dataset: The frames, in the view to show.
        port: The port. By default the system chooses a free one.
        open: Open the page in the web browser.
        wait: Print the page's address and serve until Ctrl-C. With False, the call returns at once,
            and the server runs in the background until it is closed, as a notebook needs it.
        predictions: Predictions as `evaluate` takes them. The page then shows the frames that have
            one, the worst first, each with its score and a layer of its errors.
        task: The task of the predictions, if their files do not show it.
        export: The export from which the predictions were made.
        report: The result of `check`, or its JSON file, whose findings are shown.
        workers: The number of processes that draw and that compute columns, by default one for
            each core.
        **options: The settings of the task, as `evaluate` takes them, such as `min_score`.

    Returns:
        The server, with the page's address as `url`.

    Raises:
        RequestError: The port is in use, or the settings do not fit the predictions.
        MissingError: The selection holds no frames, or none with a prediction.
        DataError: The report or the predictions cannot be read.
    """
    dataset = require_frames(as_dataset(dataset))
    require_workers(workers)
    scores = None
    if predictions is not None:  # without any, the page starts faster
        from tasnir_a2d2.browser.scores import FrameScores
        from tasnir_a2d2.scoring.predictions import open_predictions

        opened = open_predictions(
            dataset, predictions, task, export, only_predicted=True, **options
        )
        dataset, scores = opened.frames, FrameScores(opened)
    elif given := [*["task"] * bool(task), *["export"] * bool(export), *options]:
        raise RequestError(f"{given[0]} describes predictions, but none are given (--predictions).")
    if isinstance(report, str | Path):
        report = CheckReport.load(report)
    browser = Browser(partial(Answers, dataset, scores, report, workers), port)
    if open:
        browser.open()
    if wait:
        status(f"The page is at {browser.url} until Ctrl-C is pressed.")
        browser.wait()
    return browser
