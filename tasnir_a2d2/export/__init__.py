"""Datasets in other formats: one module for each."""

from dataclasses import fields
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from devkit.errors import unknown

if TYPE_CHECKING:
    from devkit.dataset import Dataset
    from tasnir_a2d2.jobs import Job, Report

FORMATS = {
    "hdf5": "hdf5:Pack",
    "kitti": "kitti:Kitti",
    "semantic-kitti": "semantic_kitti:SemanticKitti",
    "cityscapes": "cityscapes:Cityscapes",
    "coco": "coco:Coco",
    "mcap": "mcap:Bag",
    "csv": "csv:SteeringTable",
}


def convert(dataset: "Dataset", out: str | Path, *, to: str, **options: Any) -> "Report":
    """Write a dataset, with its views applied, into a new folder in another format.

    `options` are the format's own (see docs/exports.md), and `limit`, `workers`, `scheduler` and
    `shard`. The same call resumes a run that was stopped. If frames fail, the others are finished
    and `FramesFailedError` is raised.
    """
    from devkit.dataset import as_dataset
    from tasnir_a2d2.jobs import RunOptions, run

    how = {key: options.pop(key) for key in RunOptions.__annotations__ if key in options}
    job = _job(to)
    known = [field.name for field in fields(job)]
    for option in options.keys() - known:
        raise unknown(f"{to} option", option, known)
    if "scheme" in known and not options.get("scheme"):
        options["scheme"] = as_dataset(dataset).scheme
    return run(job(**options), dataset, out, **how)


def _job(to: str) -> "type[Job]":
    if to not in FORMATS:
        raise unknown("format", to, FORMATS)
    module, name = FORMATS[to].split(":")
    job: type[Job] = getattr(import_module(f"{__name__}.{module}"), name)
    return job
