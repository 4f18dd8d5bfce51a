"""Resumable jobs, which write files for each frame of a dataset.

`job` has the base class, and `runner` runs it. `plan` divides a job into tasks, and `manifest`
records which of them are finished.
"""

from tasnir_a2d2.jobs.job import FramesFailedError, Job, JobFrame, Output, Report, attempt
from tasnir_a2d2.jobs.runner import RunOptions, run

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
