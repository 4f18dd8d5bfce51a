"""`a2d2 map` on synthetic drives: time and memory, and drift beside KISS-ICP's by evo."""

import argparse
import time
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

import tasnir_a2d2 as ta
from benchmarks.harness import Row, in_new_process, peak_megabytes, report
from devkit.arrays import Floats, Ints
from devkit.core.drive import Drive
from tasnir_a2d2.synthetic import write_drive
from tasnir_a2d2.synthetic.motion import TrueMotion
from tests.devkit.mapping.roads import FEATURELESS, ROADS, write_road

NOISE: dict[str, Any] = {
    "range_noise": 0.02,
    "gyro_bias": 0.003,
    "speed_error": 0.02,
    "gps_noise": 1.0,
}
COLUMNS = "world", "from the start (%)", "over half the way (%)", "jump (m)", "bus (%)", "free (%)"


def kiss_icp_poses(drive: Drive, times: Ints) -> Floats:
    """Run KISS-ICP with its defaults on the drive's sweeps, which are motion-compensated.

    It gets the first step from the bus. Otherwise it expects a car that stands, and is often lost.
    """
    from kiss_icp.config import load_config
    from kiss_icp.kiss_icp import KissICP

    config = load_config(None)
    config.data.deskew = False
    odometry, poses = KissICP(config), []
    for t_us in times.tolist():
        if len(poses) == 1:
            odometry.last_delta = steps(drive.poses().matrices_at(times[:2]))[0]
        odometry.register_frame(drive.sweep(t_us, quick=True).xyz, np.empty(0))
        poses.append(odometry.last_pose)
    return np.array(poses)


def steps(poses: Floats) -> Floats:
    return np.linalg.inv(poses[:-1]) @ poses[1:]


def drift(truth: Floats, estimate: Floats) -> dict[str, float]:
    """Measure the drift in per cent of the distance. The second measure forgives a bad start."""
    from evo.core import metrics
    from evo.core.trajectory import PosePath3D

    reference, path = PosePath3D(poses_se3=[*truth]), PosePath3D(poses_se3=[*estimate])
    path.align_origin(reference)
    part, half = metrics.PoseRelation.translation_part, reference.path_length / 2
    absolute = metrics.APE(part)
    relative = metrics.RPE(
        part, half, metrics.Unit.meters, all_pairs=True, pairs_from_reference=True
    )
    for metric in absolute, relative:
        metric.process_data((reference, path))
    return {
        "largest error from the start": float(100 * absolute.error.max() / (2 * half)),
        "mean error over half the way": float(100 * relative.error.mean() / half),
    }


def largest_jump(truth: Floats, estimate: Floats) -> float:
    """Return the largest position error of a step from one pose to the next, in metres."""
    return float(np.linalg.norm((steps(truth) - steps(estimate))[:, :3, 3], axis=1).max())


def mapped(folder: Path, seconds: float) -> tuple[float, float, int]:
    """Map a drive in a fresh process, and return the seconds, peak megabytes and points."""
    with TemporaryDirectory() as out:
        start = time.perf_counter()
        result = ta.map(ta.open(folder).select(end=seconds), out, color=False)
        return time.perf_counter() - start, peak_megabytes(), len(result.xyz)


def write_town(folder: str, options: argparse.Namespace, seed: int, compress: bool) -> TrueMotion:
    # Mapping reads every fourth file, so the others need not be written.
    return write_drive(
        folder, seconds=options.seconds, seed=seed, lidar_density=options.density, every=4,
        images=False, compress=compress, **NOISE,
    ).motion  # fmt: skip


def costs(options: argparse.Namespace) -> Iterator[Row]:
    with TemporaryDirectory() as folder:
        write_town(folder, options, options.seeds[0], compress=True)
        for part in options.seconds / 2, options.seconds:
            taken, megabytes, points = in_new_process(mapped, Path(folder), part)
            case = f"the town: time beside the drive's ({points:,} points, {megabytes:.0f} MB peak)"
            yield Row(case, taken, part, 1, "s")


def drift_row(world: str, seed: int, options: argparse.Namespace) -> str:
    with TemporaryDirectory() as folder:
        if world == "town":
            motion, settings = write_town(folder, options, seed, compress=False), "town"
        else:
            # Each road and seed has its own speed and wheel error.
            rng = np.random.default_rng([seed, *world.encode()])
            speed, percent = rng.integers(5, 26), rng.choice([-5, -4, -3, -2, 2, 3, 4, 5])
            motion = write_road(
                folder, (ROADS | FEATURELESS)[world], seconds=options.seconds, seed=seed,
                speed=speed, lidar_density=options.density, speed_error=percent / 100,
                gps=options.gps,
            )  # fmt: skip
            settings = f"{world}, {speed} m/s, wheels {percent:+}%"
        result = ta.map(drive := ta.open(folder).drive(), color=False)
        times, ours = result.trajectory.timestamps_us, result.trajectory.matrices
        true, peer = motion.world_from_vehicle(times), kiss_icp_poses(drive, times)
        bus, _ = drift(true, drive.poses().matrices_at(times)).values()
    our_drift, peer_drift = ([*drift(true, poses).values()] for poses in (ours, peer))
    missed = world not in FEATURELESS and (our_drift > np.minimum(peer_drift, 0.5)).any()
    cells = [
        f"{settings}, seed {seed}" + " MISSED" * bool(missed),
        *(f"{one:.3f} ({other:.3f})" for one, other in zip(our_drift, peer_drift, strict=True)),
        f"{largest_jump(true, ours):.2f} ({largest_jump(true, peer):.2f})",
        f"{bus:.1f}",
        f"{100 * (result.free > 0).mean():.0f}",
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    worlds = ["town", *ROADS, *FEATURELESS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--density", type=float, default=1, help="1 needs about 4 GB of disk")
    parser.add_argument("--seeds", type=int, nargs="+", default=[11])
    parser.add_argument("--worlds", nargs="+", choices=worlds, help="default: the town")
    parser.add_argument("--gps", action="store_true", help="give the roads GPS, as the town has")
    parser.add_argument("--drift-only", action="store_true", help="in all worlds by default")
    options = parser.parse_args()
    conditions = (
        f"Synthetic, {options.seconds:g} s of six views at lidar density {options.density:g}"
    )
    if not options.drift_only:
        report(conditions, costs(options))
        print()
    print(f"{conditions}. KISS-ICP is in brackets\n\n| {' | '.join(COLUMNS)} |")
    print("|---" * len(COLUMNS) + "|")
    chosen = options.worlds or (worlds if options.drift_only else ["town"])
    for world, seed in product(chosen, options.seeds):
        print(drift_row(world, seed, options), flush=True)


if __name__ == "__main__":
    main()
