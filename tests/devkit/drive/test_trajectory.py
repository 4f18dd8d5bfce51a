import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.transform import Rotation, Slerp

import tasnir_a2d2 as ta
from devkit.drive.trajectory import Trajectory
from tests.devkit.drive.made import START

RNG = np.random.default_rng(0)
TIMES = START + RNG.integers(1, 200_000, 40).cumsum()
ROTATIONS = Rotation.from_quat(np.vstack([[1, 0, 0, 0], RNG.normal(size=(39, 4))]))
MATRICES = np.tile(np.eye(4), (40, 1, 1))
MATRICES[:, :3, :3], MATRICES[:, :3, 3] = ROTATIONS.as_matrix(), RNG.normal(0, 99, (40, 3))
POSES = Trajectory(TIMES, MATRICES)
TUM = "1533906414.000001 1 2 3 0 0 0 1\n1533906414.5 4 5 6 0 0 1 0\n"


def test_interpolation_matches_scipy():
    times = np.append(RNG.integers(TIMES[0], TIMES[-1], 300), TIMES)
    found = POSES.matrices_at(times)
    expected = Slerp(TIMES - START, ROTATIONS)(times - START).as_matrix()
    assert_allclose(found[:, :3, :3], expected, atol=1e-9)
    assert_allclose(found[:, 1, 3], np.interp(times, TIMES, MATRICES[:, 1, 3]), atol=1e-9)
    assert POSES.at(times[0]) == ta.Transform(found[0], "world", "vehicle")
    assert POSES.matrices_at([]).shape == (0, 4, 4)
    with pytest.raises(ta.MissingError, match="outside"):
        POSES.at(TIMES[-1] + 1)


def test_one_pose_is_a_trajectory():
    assert_allclose(Trajectory(TIMES[:1], MATRICES[:1]).at(TIMES[0]).matrix, MATRICES[0])


def test_tum_and_kitti_files(tmp_path):
    POSES.write_tum(tmp_path / "tum.txt")
    POSES.write_kitti(tmp_path / "kitti.txt")
    written = Rotation.from_quat(np.loadtxt(tmp_path / "tum.txt")[:, 4:])
    assert_allclose(written.as_matrix(), MATRICES[:, :3, :3], atol=1e-8)
    assert_allclose(np.loadtxt(tmp_path / "kitti.txt"), MATRICES[:, :3].reshape(-1, 12), atol=1e-8)
    again = Trajectory.read_tum(tmp_path / "tum.txt")
    assert_array_equal(again.timestamps_us, TIMES)
    assert_allclose(again.matrices, MATRICES, atol=1e-8)


@pytest.mark.parametrize(
    "content",
    [
        ("# café\n\n" + TUM).replace("\n", "\r\n").encode("cp1252"),
        TUM.replace(" ", "\t").encode("utf-16"),
        ("timestamp tx ty tz qx qy qz qw\n" + TUM).replace(" ", ",").encode("utf-8-sig"),
        "\n".join(TUM.splitlines()[::-1] * 2).encode(),
    ],
)
def test_tum_as_people_save_it(tmp_path, content):
    (tmp_path / "poses.txt").write_bytes(content)
    poses = Trajectory.read_tum(tmp_path / "poses.txt")
    assert poses.timestamps_us.tolist() == [START + 1, START + 500_000]
    assert poses.positions.tolist() == [[1, 2, 3], [4, 5, 6]]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no poses"),
        ("1 0 0 0 0 1 0 0 0 0 1 0", "line 1 is not the 8 numbers"),
        (TUM.replace(".", ","), "line 1 is not the 8 numbers"),
        (TUM.replace(".000001", "000001"), "times are in seconds"),
        (TUM.replace("0 1 0", "0 2 0"), "line 2 has a quaternion"),
        (TUM.replace(".5", ".000001"), "two different poses"),
    ],
)
def test_bad_tum_files_name_the_cause(tmp_path, text, cause):
    (tmp_path / "poses.txt").write_text(text)
    with pytest.raises(ta.DataError, match=rf"poses\.txt.*{cause}"):
        Trajectory.read_tum(tmp_path / "poses.txt")


@pytest.mark.parametrize(
    ("times", "matrices"),
    [(TIMES[::-1], MATRICES), (TIMES[:3], MATRICES), (TIMES, MATRICES * [1, 1, -1, 1])],
)
def test_impossible_trajectories_are_refused(times, matrices):
    with pytest.raises(ta.RequestError):
        Trajectory(times, matrices)
