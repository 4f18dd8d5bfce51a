"""How a job is run. None of it changes what a frame's files hold."""

import re
from typing import TypedDict

from devkit.errors import RequestError, unknown


class RunOptions(TypedDict, total=False):
    """What every job takes."""

    limit: int | None
    """At most this many of the frames that the job can use."""
    workers: int | None
    """Processes; by default one for each core. The output is the same for any number."""
    scheduler: str | None
    """The address of a Dask scheduler, whose workers then do the work."""
    shard: str | tuple[int, int] | None
    """`"I/N"` or `(I, N)`: do only the I-th of N shares. The last share to end completes it."""


def check(options: RunOptions) -> None:
    for name in options.keys() - RunOptions.__annotations__.keys():
        raise unknown("option", name, RunOptions.__annotations__)
    for name, count in ("limit", options.get("limit")), ("workers", options.get("workers")):
        if count is not None and count < 1:
            raise RequestError(f"{name} must be 1 or more.")
    if options.get("scheduler") is not None and options.get("workers"):
        raise RequestError("Give workers or a scheduler, not both: a cluster has its own workers.")
    share(options)


def share(options: RunOptions) -> slice:
    """The tasks of this shard. Shard N is shard 0, so that arrays can count from 0 or from 1."""
    if (shard := options.get("shard")) is None:
        return slice(None)
    text = "/".join(map(str, shard)) if isinstance(shard, tuple | list) else str(shard)
    match = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", text)
    index, count = map(int, match.groups()) if match else (0, 0)
    if not count or index > count:
        raise RequestError(f"A shard is I/N with I from 0 to N-1 (or 1 to N), not {text!r}.")
    return slice(index % count, None, count)
