"""The runner that every command with many outputs shares."""

from tasnir_a2d2.jobs.job import (
    FramesFailedError,
    Job,
    JobFrame,
    Output,
    Report,
    RunOptions,
    attempt,
)
from tasnir_a2d2.jobs.runner import run

__all__ = [
    "FramesFailedError",
    "Job",
    "JobFrame",
    "Output",
    "Report",
    "RunOptions",
    "attempt",
    "run",
]
