import json

import numpy as np
import pytest

pytest.importorskip("small_gicp", reason="needs the mapping extra")
pytest.importorskip("evo")

import tasnir_a2d2 as ta
from benchmarks.mapping import drift, kiss_icp_poses, largest_jump, steps
from tests.devkit.mapping.roads import FEATURELESS, ROADS, write_road


def mapped(folder, motion):
    """The result, and its true poses."""
    result = ta.map(ta.open(folder), color=False)
    return result, motion.world_from_vehicle(result.trajectory.timestamps_us)


def metres(poses):
    return np.linalg.norm(steps(poses)[:, :3, 3], axis=1).sum()


@pytest.mark.parametrize(
    ("road", "speed"), [("walls and trunks", 12), ("hills", 18), ("stop and go among trees", 9)]
)
def test_trees_correct_the_wheels_without_jumps(road, speed, tmp_path):
    pytest.importorskip("kiss_icp")
    result, true = mapped(tmp_path, write_road(tmp_path, ROADS[road], seconds=5, speed=speed))
    ours = result.trajectory
    peer = drift(true, kiss_icp_poses(ta.open(tmp_path).drive(), ours.timestamps_us))
    for measure, percent in drift(true, ours.matrices).items():
        assert percent < min(0.5, peer[measure])
    assert largest_jump(true, ours.matrices) < 0.1
    assert (result.free[15:] > 0).mean() < 0.1  # by then all cameras have started


def test_the_wheel_scale_carries_on_where_the_trunks_end(tmp_path):
    motion = write_road(tmp_path, ROADS["trunks, then bare walls"], seconds=8, speed=22)
    result, true = mapped(tmp_path, motion)
    assert result.free[-15:].all()
    assert metres(result.trajectory.matrices[-15:]) == pytest.approx(metres(true[-15:]), rel=0.005)


def test_cars_that_keep_pace_in_a_tunnel_do_not_hold_the_car_back(tmp_path):
    motion = write_road(tmp_path, FEATURELESS["tunnel and traffic"], seconds=3, speed=2.5)
    result, true = mapped(tmp_path, motion)
    assert metres(result.trajectory.matrices) == pytest.approx(1.04 * metres(true), rel=0.005)
    assert (result.free[5:] == 1).all()


def test_trunks_win_over_wheels_that_slip(tmp_path):
    motion = write_road(tmp_path, ROADS["walls and trunks"], seconds=4, speed_error=0)
    bus = json.loads((path := next(tmp_path.rglob("*bus_signals.json"))).read_text())
    for reading in bus["vehicle_speed"]["values"][200:250]:  # the third second of the images
        reading[1] *= 0.85
    path.write_text(json.dumps(bus))
    result, true = mapped(tmp_path, motion)
    assert metres(result.trajectory.matrices) == pytest.approx(metres(true), rel=0.005)
