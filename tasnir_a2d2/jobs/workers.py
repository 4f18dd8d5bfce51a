"""Moved to `devkit.workers`. This module goes when its last importer has changed."""

from devkit.workers import map_frames, run_on_cluster, run_tasks, worker_count

__all__ = ["map_frames", "run_on_cluster", "run_tasks", "worker_count"]
