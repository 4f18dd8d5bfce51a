import csv

import cv2
import numpy as np
import pytest

import tasnir_a2d2 as ta
from devkit.drive.trajectory import Trajectory

pycolmap = pytest.importorskip("pycolmap")


def model_of(dataset, out, **options):
    ta.convert(dataset, out, to="colmap", **options)
    model = pycolmap.Reconstruction(out / "sparse/0")
    points = list(model.points3D.values())
    return model, np.array([p.xyz for p in points]), np.array([p.color for p in points], int)


@pytest.fixture(scope="module")
def drive(drive_folder):
    return ta.open(drive_folder).select(camera=["front_center", "side_left"], end=0.5)


@pytest.fixture(scope="module")
def export(drive, true_poses, tmp_path_factory):
    out = tmp_path_factory.mktemp("colmap")
    return out, *model_of(drive, out, poses=true_poses)


def test_pycolmap_projects_the_world_as_the_true_cameras_do(export, drive, drive_truth):
    out, model, xyz, _ = export
    keys = {r["id"]: r["key"] for r in csv.DictReader((out / "ids.csv").read_text().splitlines())}
    assert model.num_reg_images() == len(keys) > 20 and model.num_cameras() == 2
    assert np.median(drive_truth.surface_distance(xyz)) < 0.01
    for image in model.images.values():
        sample = drive.undistorted()[keys[image.name]]
        assert (out / "images" / image.name).read_bytes() == sample.encoded()
        pose = drive_truth.world_from_camera(sample.key)
        ours = sample.camera.project((xyz - pose[:3, 3]) @ pose[:3, :3])
        theirs = image.camera.img_from_cam(image.cam_from_world() * xyz[ours.visible])
        assert theirs == pytest.approx(ours.uv[ours.visible] + 0.5, abs=0.05)


def test_the_cloud_lines_up_with_the_images(export):
    out, model, xyz, rgb = export
    errors = {shift: [] for shift in [(0, 0), (3, 0), (-3, 0), (0, 3), (0, -3)]}
    for image in model.images.values():
        pixels, local = (
            cv2.imread(out / "images" / image.name)[..., ::-1],
            image.cam_from_world() * xyz,
        )
        uv = image.camera.img_from_cam(local)
        seen = ((uv > 3) & (uv < np.array(pixels.shape[1::-1]) - 3)).all(axis=1)
        for shift, found in errors.items():
            u, v = (uv[seen] + shift).astype(int).T
            found += np.abs(pixels[v, u] - rgb[seen]).mean(axis=1).tolist()
    aligned, *shifted = map(np.mean, errors.values())
    assert aligned < 0.75 * min(shifted)


def test_poses_far_from_the_origin_lose_no_precision(export, drive, true_poses, tmp_path):
    poses, offset = Trajectory.read_tum(true_poses), np.array([690_000, 5_400_000, 0])
    matrices = poses.matrices_at(poses.timestamps_us)
    matrices[:, :3, 3] += offset
    Trajectory(poses.timestamps_us, matrices).write_tum(tmp_path / "utm.tum")
    far = model_of(drive, tmp_path / "out", poses=tmp_path / "utm.tum")[1]
    assert len(far) == pytest.approx(len(export[2]), rel=0.002)


def test_the_bus_gives_poses_and_a_larger_voxel_fewer_points(export, drive, tmp_path):
    model, xyz, _ = model_of(drive, tmp_path, voxel=1)
    assert 0 < len(xyz) < len(export[2]) / 2

    def travelled(images):
        return np.linalg.norm(images[1].projection_center() - images[12].projection_center())

    assert travelled(model.images) == pytest.approx(travelled(export[1].images), abs=0.05)


def test_labelled_scenes_and_a_wrong_voxel_are_refused(labelled, drive, tmp_path):
    with pytest.raises(ta.MissingError, match="needs the poses of a drive"):
        ta.convert(labelled, tmp_path, to="colmap")
    with pytest.raises(ta.RequestError, match="voxel must be"):
        ta.convert(drive, tmp_path, to="colmap", voxel=0)
