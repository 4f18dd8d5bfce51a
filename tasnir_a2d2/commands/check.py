"""The `check` command, which runs the checks of `tasnir_a2d2/checks/` on a dataset."""

from collections import Counter, defaultdict
from functools import partial

import numpy as np

from devkit.core.dataset import Dataset, as_dataset, require_frames
from devkit.errors import DataError, if_present
from devkit.workers import map_frames
from tasnir_a2d2.checks import completeness, distortion
from tasnir_a2d2.checks.findings import CALIBRATION, CheckReport, Finding, camera_key
from tasnir_a2d2.checks.frame import check_frame

_STATES = ("aligned", "misaligned", "undecided")


def check(
    dataset: Dataset, *, workers: int | None = None, scheduler: str | None = None
) -> CheckReport:
    """Read every file of the selected frames, and report what is broken, missing or misaligned.

    It checks the stored data, so the dataset's view makes no difference. It changes no file. A
    damaged file becomes a finding, and raises no error.

    Args:
        dataset: The frames to check, or one sample.
        workers: The number of processes, by default one for each core. The report is the same for
            any number.
        scheduler: The address of a Dask scheduler, whose workers then read the frames.

    Returns:
        The errors and warnings. Its `usable_frames` leaves out the frames with errors.

    Raises:
        MissingError: The selection holds no frames.
        RequestError: `dataset` is not a dataset, or `workers` is below 1.
    """
    dataset = require_frames(as_dataset(dataset))
    stored = dataset.as_stored().with_rows(np.unique(dataset.rows))
    try:
        if_present(lambda: stored.rig)
    except DataError as error:
        message = f"{error}. No frame can be read until the calibration is repaired."
        return CheckReport((Finding(CALIBRATION, "broken", "error", message),))
    damage = stored.damage.items()
    findings = [Finding(file, "broken", "error", f"{file} {cause}.") for file, cause in damage]
    unread = (files for files in stored.unread if files.example not in stored.damage)
    findings += [Finding(files.example, "unread", "warning", str(files)) for files in unread]
    states: dict[str, Counter[str]] = defaultdict(Counter)
    times, lacks_time = np.empty(len(stored), np.int64), np.empty(len(stored), bool)
    evidence: dict[str, distortion.DistortionEvidence] = {}
    read = partial(check_frame, measured_rows=distortion.rows_to_measure(stored))
    for position, found in map_frames("check", read, stored, workers, scheduler):
        findings += found.findings
        times[position], lacks_time[position] = found.timestamp_us, found.lacks_time
        for modality, state in found.alignment.items():
            states[modality][state] += 1
        if new := found.distortion:
            key = camera_key(stored[position])
            evidence[key] = evidence[key] + new if key in evidence else new
    images = distortion.stored_images(stored, evidence)
    findings += distortion.stored_findings(stored, images)
    findings += completeness.missing_modalities(stored, lacks_time)
    findings += completeness.camera_time_findings(stored, times)
    findings += completeness.bus_time_findings(stored, times)
    alignment = {name: {s: states[name][s] for s in _STATES} for name in sorted(states)}
    return CheckReport(_in_order(findings), len(stored), alignment, stored.notes, images)


def _in_order(findings: list[Finding]) -> tuple[Finding, ...]:
    def sort_key(finding: Finding) -> tuple[str, int, str]:
        group, _, last = finding.key.rpartition("/")
        return group, len(last) * last.isdecimal(), last  # so that frame 10 follows frame 9

    return tuple(sorted(findings, key=sort_key))
