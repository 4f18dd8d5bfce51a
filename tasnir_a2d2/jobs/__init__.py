"""The runner that every command with many outputs shares."""

from tasnir_a2d2.jobs.job import Frame, Job, attempt
from tasnir_a2d2.jobs.options import RunOptions
from tasnir_a2d2.jobs.output import Output
from tasnir_a2d2.jobs.report import FramesFailedError, Report
from tasnir_a2d2.jobs.runner import run

__all__ = ["Frame", "FramesFailedError", "Job", "Output", "Report", "RunOptions", "attempt", "run"]
