"""`convert`: write a dataset in another format."""

from dataclasses import fields
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from devkit.core.dataset import Dataset, as_dataset
from devkit.errors import RequestError, unknown
from tasnir_a2d2.export import FORMATS
from tasnir_a2d2.jobs import Job, Report, RunOptions, run


def convert(dataset: Dataset, out: str | Path, *, to: str, **options: Any) -> Report:
    """Write a dataset, with its views applied, into a new folder in another format.

    `options` are the format's own (see docs/exports.md), and `limit`, `workers`, `scheduler` and
    `shard`. The same call resumes a run that was stopped. If frames fail, the others are finished
    and `FramesFailedError` is raised.
    """

    how = {key: options.pop(key) for key in RunOptions.__annotations__ if key in options}
    if to not in FORMATS:
        raise RequestError(unknown("format", to, FORMATS))
    job: type[Job] = resolve_name(FORMATS[to])
    known = [field.name for field in fields(job)]
    for option in options.keys() - known:
        raise RequestError(unknown(f"{to} option", option, known))
    if "scheme" in known and not options.get("scheme"):
        options["scheme"] = as_dataset(dataset).scheme
    return run(job(**options), dataset, out, **how)
