import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tasnir_a2d2 as ta
from tasnir_a2d2.synthetic.raycast import cast_rays
from tests.support import LIDAR_KEY


@pytest.fixture(scope="module")
def dense_folder(tmp_path_factory):
    """One camera with all of its returns, since occlusion is told from their density."""
    folder = tmp_path_factory.mktemp("dense")
    ta.synthetic.write_drive(folder, seconds=0.9, every=4, cameras=["front_center"])
    return folder


def true_share(truth, sample, xyz):
    """How far along the ray to each point the first true surface lies; 1 if it is the point."""
    pose, distance = truth.world_from_camera(sample.key), np.linalg.norm(xyz, axis=1)
    rays = (xyz / distance[:, None]) @ pose[:3, :3].T
    return cast_rays(truth.geometry, np.tile(pose[:3, 3], (len(xyz), 1)), rays)[0] / distance


def test_hidden_points_go_and_visible_ones_stay(dense_folder):
    drive, truth = ta.open(dense_folder).drive(), ta.synthetic.load_truth(dense_folder)
    sample = drive.frames("front_center")[3]
    cloud = drive.accumulate(sample.timestamp_us - 400_000, sample.timestamp_us + 400_000)
    cloud = cloud.transformed(drive.dataset.rig.mounts[sample.camera.frame].inverse())
    before = true_share(truth, sample, cloud.xyz[sample.camera.project(cloud).visible]) < 0.85
    after = true_share(truth, sample, drive.visible_points(sample, seconds=0.8).xyz) < 0.85
    assert before.sum() > 1000
    assert after.sum() < 0.15 * before.sum()
    assert (~after).sum() > 0.95 * (~before).sum()


def test_depth_grows_denser_and_stays_true_in_any_view(dense_folder):
    dataset = ta.open(dense_folder).cropped(left=40, top=20, width=400, height=270)
    drive, truth = dataset.drive(), ta.synthetic.load_truth(dense_folder)
    sample, filled = drive.frames("front_center")[3], [0]
    for options in {}, {"seconds": 0.8}, {"seconds": 0.8, "dense": True}:
        depth = drive.depth(sample, **options)
        assert (depth.shape, depth.dtype) == ((270, 400), np.float32)
        rows, columns = np.nonzero(depth)
        xyz = sample.camera.unproject(np.column_stack([columns, rows]), depth[rows, columns])
        assert np.percentile(abs(true_share(truth, sample, xyz[::7]) - 1), 85) < 0.02
        assert len(rows) > 1.8 * filled[-1]
        filled.append(len(rows))


def test_a_point_has_the_colour_of_the_camera_that_sees_it(drive):
    time = drive.start_us + 500_000
    for sample in drive.surround(time).values():
        (u, v), cloud = (round(c) for c in sample.camera.matrix[:2, 2]), sample.lidar()[:2]
        cloud.xyz[:] = sample.camera.unproject([(u, v), (u, v)], [9, 30])
        in_vehicle = drive.dataset.rig.mounts[cloud.frame].apply(cloud)
        in_world = drive.poses().at(sample.timestamp_us).apply(in_vehicle)
        rgb, seen = drive.colors(in_world, time)
        assert seen[0]
        assert_array_equal(rgb[0], sample.image()[v, u])
        alone = drive.dataset.select(camera=sample.camera_name).drive()
        rgb, seen = alone.colors(in_world, time)
        assert (seen.tolist(), rgb[1].tolist()) == ([True, False], [0, 0, 0])


def test_empty_clouds_and_views(drive):
    sample = drive.frames("front_center")[0]
    rgb, seen = drive.colors(sample.lidar()[:0], sample.timestamp_us)
    assert (rgb.shape, seen.shape) == ((0, 3), (0,))
    speck = sample.cropped(left=0, top=0, width=1, height=1)
    assert drive.depth(speck, dense=True).shape == (1, 1)


def test_a_real_labelled_frame_needs_no_bus(real):
    sample = real[LIDAR_KEY].resized(width=480, height=302)
    plain, sparse = sample.depth(), sample.drive().depth(sample)
    assert (sparse > 0).sum() > 0.85 * (plain > 0).sum()
    dense = sample.drive().depth(sample, dense=True)
    assert_array_equal(dense[sparse > 0], sparse[sparse > 0])
    assert (dense > 0).sum() > 5 * (sparse > 0).sum()
