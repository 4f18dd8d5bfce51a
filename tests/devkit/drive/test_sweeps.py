import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tasnir_a2d2 as ta
from devkit.drive import sweeps as lidar_files
from devkit.drive.trajectory import Trajectory
from tests.devkit.drive.made import assert_true_sweep, matched, true_returns
from tests.support import edit_npz


def test_consecutive_sweeps_hold_every_return_once(any_drive, truth):
    found = []
    for time in range(any_drive.start_us - 100_000, any_drive.end_us + 120_000, 100_000):
        sweep = any_drive.sweep(time)
        returns, error = matched(truth, sweep, time)
        found.append(returns)
        assert (sweep.frame, error < 0.01) == ("vehicle", True)
    assert_array_equal(np.concatenate(found), np.arange(len(truth.returns)))


def test_sweeps_lie_on_the_true_surfaces_despite_a_poor_bus(tmp_path):
    errors = {"gps_noise": 2, "gyro_bias": 0.003, "speed_error": 0.02}
    truth = ta.synthetic.write_drive(
        tmp_path, seconds=0.6, seed=1, images=False, lidar_density=0.03, compress=True, **errors
    )
    drive = ta.open(tmp_path).drive()
    pose = truth.world_from_vehicle(time := drive.start_us + 310_000)
    assert truth.surface_distance(drive.sweep(time).xyz @ pose[:3, :3].T + pose[:3, 3]).max() < 0.05


def test_each_file_is_read_once_and_few_are_kept(drive_folder, monkeypatch):
    drive, reads = ta.open(drive_folder).drive(), []
    source, read = drive.dataset.source, drive.dataset.source.lidar
    monkeypatch.setattr(source, "lidar", lambda row: reads.append(row) or read(row))
    for time in range(drive.start_us, drive.end_us, 100_000):
        drive.dataset.drive().sweep(time)
    assert sorted(reads) == list(range(len(drive.dataset)))
    lidar_files.read_clouds(source, [0])
    assert reads.count(0) == 2


def test_quick_sweeps_lose_little(drive, truth):
    time = drive.start_us + 500_000
    found, error = matched(truth, drive.sweep(time, quick=True), time)
    expected = true_returns(truth, time - 50_000, time + 50_000)
    assert len(np.intersect1d(found, expected)) == len(found) > 0.98 * len(expected)
    assert error < 0.01


@pytest.mark.parametrize("at_ms", [None, 1500])
def test_accumulation(any_drive, truth, at_ms):
    start = any_drive.start_us + 111_111
    at = at_ms and start + at_ms * 1000
    cloud = any_drive.accumulate(start, start + 700_000, at=at)
    found, error = matched(truth, cloud, at or start + 350_000)
    assert_array_equal(found, true_returns(truth, start, start + 700_000))
    assert error < 0.01


def test_scans_split_the_sweep(drive):
    sweep = drive.sweep(time := drive.start_us + 400_000)
    for lidar in drive.dataset.rig.lidars:
        scan = drive.scan(lidar, time)
        back = drive.dataset.rig.mounts[f"lidar/{lidar}"].apply(scan)
        assert len(scan)
        assert_allclose(back.xyz, sweep.xyz[sweep.sensor == lidar], atol=1e-9)


def test_without_a_bus_the_lidar_tells_the_motion(copy_without, truth):
    drive = ta.open(copy_without("*.png", "*bus*")).drive()
    for time in drive.start_us - 20_000, drive.start_us + 250_000, drive.end_us:
        assert_true_sweep(truth, drive, time)
    cloud = drive.accumulate(drive.start_us, drive.end_us, at=drive.end_us)
    assert matched(truth, cloud, drive.end_us)[1] < 0.01
    assert "bus signals" in drive.missing
    with pytest.raises(ta.MissingError, match="no bus signals"):
        drive.poses()


def test_with_no_motion_at_all_a_sweep_says_so(copy_without, drive, caplog):
    time = drive.start_us + 500_000
    keys = [sample.key for sample in drive.surround(time).values()]
    alone = ta.open(copy_without("*.png", "*bus*")).select(key=keys).drive()
    assert len(alone.sweep(time)) > 0.95 * len(drive.sweep(time))
    assert "Neither bus nor lidar" in caplog.text
    with pytest.raises(ta.MissingError, match="Neither bus nor lidar"):
        alone.sweep(time + 60_000)


def test_missing_files_and_lidar_clocks_far_apart(copy_without, truth):
    folder = copy_without("*.png", "*sideleft*", "*frontleft_*[013].npz")
    expected = set()

    def shift_one_clock(fields):
        ids, times = fields["pcloud_attr.lidar_id"], fields["pcloud_attr.rectime"]
        fields["pcloud_attr.timestamp"] += (ids == 2) * 10**9
        kept = fields["pcloud_attr.valid"] & (time - 50_000 <= times) & (times < time + 50_000)
        expected.update(zip(ids[kept].tolist(), times[kept].tolist(), strict=True))

    time = (drive := ta.open(folder).drive()).start_us + 500_000
    for path in folder.rglob("*.npz"):
        edit_npz(path, shift_one_clock)
    found, error = matched(truth, drive.sweep(time), time)
    assert (len(found), len(set(found)), error < 0.01) == (len(expected), len(expected), True)
    assert "the cameras side_left" in drive.missing


def test_given_poses_replace_the_estimate(drive, truth, tmp_path):
    times = np.arange(drive.start_us, drive.end_us, 20_000)
    Trajectory(times, truth.world_from_vehicle(times)).write_tum(tmp_path / "true.txt")
    refined = drive.with_poses(tmp_path / "true.txt")
    assert_allclose(
        refined.poses().at(times[7]).matrix, truth.world_from_vehicle(times[7]), atol=1e-6
    )
    assert_true_sweep(truth, refined, times[0])
    still = drive.with_poses(Trajectory(times, np.tile(np.eye(4), (len(times), 1, 1))))
    assert matched(truth, still.accumulate(times[0], times[-1], at=times[0]), times[0])[1] > 1
    with pytest.raises(ta.RequestError, match="cameras' clock"):
        drive.with_poses(Trajectory(times - 37_000_000, truth.world_from_vehicle(times)))


def test_what_cannot_be_fused_is_named(copy_without, drive):
    with pytest.raises(ta.MissingError, match="no lidar from"):
        drive.sweep(drive.start_us - 37_000_000)
    with pytest.raises(ta.RequestError, match="before the end"):
        drive.accumulate(drive.end_us, drive.start_us)
    with pytest.raises(ta.MissingError, match="no lidar files"):
        ta.open(copy_without("*.png", "*.npz")).drive().sweep(drive.start_us)
