"""Checks a whole dataset."""

from collections import Counter, defaultdict
from dataclasses import replace
from functools import partial

import numpy as np

from devkit.core.dataset import Dataset, as_dataset
from devkit.core.view import View
from devkit.errors import DataError, if_present
from tasnir_a2d2.checks.completeness import bus_clocks, camera_clocks, missing_partners
from tasnir_a2d2.checks.distortion import (
    Evidence,
    camera_key,
    rows_to_measure,
    stored_findings,
    stored_images,
)
from tasnir_a2d2.checks.findings import CALIBRATION, CheckReport, Finding
from tasnir_a2d2.checks.frame import inspect
from tasnir_a2d2.jobs.workers import map_frames

_STATES = ("aligned", "misaligned", "undecided")


def check(dataset: Dataset, *, workers: int | None = None) -> CheckReport:
    """Read every file of the selected frames, and report what is wrong. Nothing is changed.

    Views are left aside, since it is the stored data that is checked. `workers` is the number of
    processes, by default one for each core; the report is the same for any number.
    """
    dataset = as_dataset(dataset)
    stored = replace(dataset, view=View(), rows=np.unique(dataset.rows))
    try:
        if_present(lambda: stored.rig)
    except DataError as error:
        message = f"{error}. No frame can be read until it is mended."
        return CheckReport((Finding(CALIBRATION, "broken", "error", message),))
    damage = stored.damage.items()
    findings = [Finding(file, "broken", "error", f"{file} {cause}.") for file, cause in damage]
    unread = (files for files in stored.unread if files.example not in stored.damage)
    findings += [Finding(files.example, "unread", "warning", str(files)) for files in unread]
    states: dict[str, Counter[str]] = defaultdict(Counter)
    times, lacks_time = np.empty(len(stored), np.int64), np.empty(len(stored), bool)
    evidence: dict[str, Evidence] = {}
    read = partial(inspect, measured_rows=rows_to_measure(stored))
    for place, found in map_frames("check", read, stored, workers):
        findings += found.findings
        times[place], lacks_time[place] = found.timestamp_us, found.lacks_time
        for modality, state in found.alignment.items():
            states[modality][state] += 1
        if new := found.distortion:
            key = camera_key(stored[place])
            evidence[key] = evidence[key] + new if key in evidence else new
    images = stored_images(stored, evidence)
    findings += stored_findings(stored, images)
    findings += missing_partners(stored, lacks_time)
    findings += [*camera_clocks(stored, times), *bus_clocks(stored, times)]
    alignment = {name: {s: states[name][s] for s in _STATES} for name in sorted(states)}
    return CheckReport(_in_order(findings), len(stored), alignment, stored.notes, images)


def _in_order(findings: list[Finding]) -> tuple[Finding, ...]:
    def place(finding: Finding) -> tuple[str, int, str]:
        group, _, last = finding.key.rpartition("/")
        return group, len(last) * last.isdecimal(), last  # so that frame 10 follows frame 9

    return tuple(sorted(findings, key=place))
