"""`a2d2 map` on synthetic drives: drift beside KISS-ICP's by evo, and time and memory."""

import argparse
import time
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

import tasnir_a2d2 as ta
from benchmarks.harness import Row, in_new_process, peak_megabytes, report
from devkit.arrays import Floats, Ints
from devkit.drive import Drive
from tasnir_a2d2.synthetic import write_drive

NOISE: dict[str, Any] = {
    "range_noise": 0.02,
    "gyro_bias": 0.003,
    "speed_error": 0.02,
    "gps_noise": 1.0,
}


def kiss_icp_poses(drive: Drive, times: Ints) -> Floats:
    """With its defaults, on the sweeps that we register. They are motion-compensated already."""
    from kiss_icp.config import load_config
    from kiss_icp.kiss_icp import KissICP

    config = load_config(None)
    config.data.deskew = False
    odometry, poses = KissICP(config), []
    for t_us in times.tolist():
        odometry.register_frame(drive.sweep(t_us, quick=True).xyz, np.empty(0))
        poses.append(odometry.last_pose)
    return np.array(poses)


def drift(truth: Floats, estimate: Floats) -> dict[str, float]:
    """Per cent of the distance. The second measure forgives a bad start."""
    from evo.core import metrics
    from evo.core.trajectory import PosePath3D

    reference, path = PosePath3D(poses_se3=[*truth]), PosePath3D(poses_se3=[*estimate])
    path.align_origin(reference)
    part, half = metrics.PoseRelation.translation_part, reference.path_length / 2
    absolute = metrics.APE(part)
    relative = metrics.RPE(part, half, metrics.Unit.meters, all_pairs=True)
    for metric in absolute, relative:
        metric.process_data((reference, path))
    return {
        "largest error from the start": float(100 * absolute.error.max() / (2 * half)),
        "mean error over half the way": float(100 * relative.error.mean() / half),
    }


def mapped(folder: Path, seconds: float) -> tuple[float, float, int]:
    """Seconds from opening to written files, peak megabytes and points. For a fresh process."""
    with TemporaryDirectory() as out:
        start = time.perf_counter()
        result = ta.map(ta.open(folder).select(end=seconds), out, color=False)
        return time.perf_counter() - start, peak_megabytes(), len(result.xyz)


def rows(options: argparse.Namespace) -> Iterator[Row]:
    for seed in options.seeds:
        with TemporaryDirectory() as name:
            # Mapping reads every fourth file, so the others need not be written.
            truth = write_drive(
                name, seconds=options.seconds, seed=seed, lidar_density=options.density, every=4,
                images=False, compress=options.timed, **NOISE,
            )  # fmt: skip
            if options.timed:
                yield from costs(Path(name), seed, options.seconds)
            poses = ta.map(drive := ta.open(name).drive(), color=False).trajectory
            true = truth.world_from_vehicle(poses.timestamps_us)
            peer = drift(true, kiss_icp_poses(drive, poses.timestamps_us))
            for measure, ours in drift(true, poses.matrices).items():
                yield Row(f"seed {seed}: {measure}", 1e3 * ours, 1e3 * peer[measure], 1, "mm/100 m")


def costs(folder: Path, seed: int, seconds: float) -> Iterator[Row]:
    for part in seconds / 2, seconds:
        taken, megabytes, points = in_new_process(mapped, folder, part)
        case = f"seed {seed}: time beside the drive's ({points:,} points, {megabytes:.0f} MB peak)"
        yield Row(case, taken, part, 1, "s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--density", type=float, default=1, help="1 needs about 4 GB of disk")
    parser.add_argument("--seeds", type=int, nargs="+", default=[11])
    parser.add_argument("--drift-only", dest="timed", action="store_false")
    options = parser.parse_args()
    conditions = f"{options.seconds:g} s of six views at lidar density {options.density:g}"
    report(f"Synthetic, {conditions}. A drift of 0.5% is 500 mm/100 m", rows(options))


if __name__ == "__main__":
    main()
