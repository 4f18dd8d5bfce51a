"""Downloading a part of A2D2 from Audi's per-file mirror."""

from collections.abc import Callable
from os import PathLike
from pathlib import Path

from devkit.dataset import Names, listed
from devkit.errors import RequestError
from devkit.storage.bucket import Bucket
from devkit.storage.locations import is_url
from devkit.storage.s3 import MIRROR
from tasnir_a2d2.fetching.choice import Choice, chosen_files
from tasnir_a2d2.fetching.plan import Download
from tasnir_a2d2.fetching.sample import sample_files
from tasnir_a2d2.fetching.transfer import fetch_all


def download(
    out: str | PathLike[str],
    *,
    subset: str | None = None,
    scene: Names | None = None,
    camera: Names | None = None,
    modality: Names | None = None,
    split: str | None = None,
    limit: int | None = None,
    sample: bool = False,
    dry_run: bool = False,
    overwrite: bool = False,
    workers: int = 8,
    source: str = f"s3://{MIRROR}",
    announce: Callable[[Download], object] = lambda download: None,
) -> Download:
    """Fetch frames in A2D2's own layout, with the calibration and licence. The same call resumes.

    Args:
        subset: `labelled`, `boxes` or `drives`. It is `labelled` unless scenes are named.
        modality: Of image, label, instances, lidar, boxes and bus; all by default.
        limit: At most this many frames, in key order.
        sample: Instead of a selection, about 100 MB of labelled frames and of a drive.
        overwrite: Replace files that differ from the mirror's. Otherwise they are kept, and fail.
        source: Another bucket, or a folder in one, that is laid out like Audi's.
        announce: Is told the files and their size, before any is fetched.
    """
    choice = Choice(subset, listed(scene), listed(camera), listed(modality), split, limit)
    if sample and choice != Choice():
        raise RequestError("The sample is a selection of its own; leave out the others.")
    if workers < 1:
        raise RequestError(f"workers must be at least 1, not {workers}.")
    folder, bucket = Path(out).expanduser().absolute(), Bucket.at(source)
    if is_url(out) or folder.is_file():
        raise RequestError(f"{out} is no folder on this machine; name one to download into.")
    bucket.require_files()
    planned = Download.of(folder, sample_files(bucket) if sample else chosen_files(bucket, choice))
    announce(planned)
    if not dry_run:
        fetch_all(bucket, planned, workers, overwrite)
    return planned
