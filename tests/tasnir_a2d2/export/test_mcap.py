"""rosbags encodes the messages, so mcap-ros2-support is the one to decode them."""

import shutil
from collections import defaultdict
from itertools import pairwise

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import tasnir_a2d2 as ta
from tests.tasnir_a2d2.export.outputs import files_of

make_reader = pytest.importorskip("mcap.reader").make_reader
DecoderFactory = pytest.importorskip("mcap_ros2.decoder").DecoderFactory
highlevel = pytest.importorskip("rosbags.highlevel")


def read(folder):
    """By topic, the times in microseconds and the messages, in the order of the files."""
    topics, last = defaultdict(list), 0
    for path in sorted(folder.rglob("*.mcap")):
        with path.open("rb") as file:
            reader = make_reader(file, validate_crcs=True, decoder_factories=[DecoderFactory()])
            assert reader.get_header().profile == "ros2"
            for _, channel, record, message in reader.iter_decoded_messages(log_time_order=False):
                assert record.log_time >= last
                topics[channel.topic].append(((last := record.log_time) // 1000, message))
    return topics


def read_points(cloud):
    formats = {2: "u1", 7: "<f4"}
    fields = {field.name: (formats[field.datatype], field.offset) for field in cloud.fields}
    return np.ndarray(cloud.width, np.dtype(fields), cloud.data, strides=cloud.point_step)


def xyz(vector):
    return [vector.x, vector.y, vector.z]


def matrix(rotation, translation):
    turn = Rotation.from_quat([*xyz(rotation), rotation.w]).as_matrix()
    return np.block([[turn, np.c_[xyz(translation)]], [np.array([0, 0, 0, 1])]])


@pytest.fixture(scope="module")
def export(drive_folder, true_poses, tmp_path_factory):
    options = {"to": "mcap", "poses": true_poses, "frames_per_file": 50, "workers": 1}
    return ta.convert(ta.open(drive_folder), tmp_path_factory.mktemp("bag"), **options).out


@pytest.fixture(scope="module")
def topics(export):
    return read(export)


def test_images_are_the_stored_files(topics, drive_truth):
    for frame in drive_truth.frames.values():
        images = dict(topics[f"/camera/{frame.camera}/image/compressed"])
        assert (frame.timestamp_us in images) == frame.has_json
        if image := images.get(frame.timestamp_us):
            stored = drive_truth.folder / frame.path("camera_lidar", "camera", ".png")
            assert bytes(image.data) == stored.read_bytes()
            stamp = image.header.stamp
            assert stamp.sec * 10**9 + stamp.nanosec == frame.timestamp_us * 1000


def test_clouds_hold_each_return_once_across_files(topics, drive_truth):
    found = []
    for time, message in topics["/lidar/points"]:
        points = read_points(message)
        times = time + np.round(points["time_offset"] * 1e6).astype(np.int64)
        sensors = np.array(sorted(ta.synthetic.LIDARS))[points["lidar"]]
        found.append(places := drive_truth.returns.find(sensors, times))
        local = np.column_stack([points["x"], points["y"], points["z"], np.ones(len(points))])
        world = local @ drive_truth.world_from_vehicle(time)[:3].T
        assert np.abs(world - drive_truth.returns.xyz[places]).max() < 0.02
    assert len(found) >= 10 and (np.diff(np.sort(np.concatenate(found))) == 1).all()


def test_mounts_and_poses_are_the_true_ones(topics, drive_truth):
    mounts = {t.child_frame_id: t.transform for t in topics["/tf_static"][0][1].transforms}
    for name, camera in drive_truth.rig.cameras.items():
        optical = mounts[topics[f"/camera/{name}/camera_info"][0][1].header.frame_id]
        forward, left, up, origin = camera.vehicle_from_camera.T
        expected = np.column_stack([-left, -up, forward, origin])
        assert matrix(optical.rotation, optical.translation) == pytest.approx(expected, abs=1e-6)
    assert {b - a for (a, _), (b, _) in pairwise(topics["/odom"])} == {20_000}
    for (time, odometry), (_, tf) in zip(topics["/odom"], topics["/tf"], strict=True):
        pose, step, twist = odometry.pose.pose, tf.transforms[0].transform, odometry.twist.twist
        expected = pytest.approx(drive_truth.world_from_vehicle(time), abs=1e-3)
        assert matrix(pose.orientation, pose.position) == expected
        assert matrix(step.rotation, step.translation) == expected
        bus = drive_truth.bus(time)
        assert twist.linear.x == pytest.approx(bus["vehicle_speed"], abs=0.05)
        assert twist.angular.z == pytest.approx(bus["angular_velocity_omega_z"], abs=0.01)


def test_the_bus_is_signed_and_in_si_units(topics, drive_truth):
    readings = {
        "vehicle_speed": ("/bus/vehicle_speed", lambda m: m.data, 0.05),
        "steering_wheel_angle": ("/bus/steering_wheel_angle", lambda m: m.data, 0.02),
        "angular_velocity_omega_z": ("/imu", lambda m: m.angular_velocity.z, 0.01),
        "acceleration_y": ("/imu", lambda m: m.linear_acceleration.y, 0.3),
        "latitude_degree": ("/gps/fix", lambda m: m.latitude, 1e-5),
        "longitude_degree": ("/gps/fix", lambda m: m.longitude, 1e-5),
    }
    for name, (topic, value_of, tolerance) in readings.items():
        times, messages = zip(*topics[topic], strict=True)
        assert len(set(times)) == len(times) > 3
        errors = np.array([*map(value_of, messages)]) - drive_truth.bus(np.array(times))[name]
        assert np.nanmax(np.abs(errors)) < tolerance


def test_the_files_make_one_bag(export, topics):
    with highlevel.AnyReader([export / ta.synthetic.DRIVE_SCENE]) as bag:
        counts = {topic: len(messages) for topic, messages in topics.items()}
        assert {topic: info.msgcount for topic, info in bag.topics.items()} == counts
        assert sum(1 for _ in bag.messages()) == sum(counts.values())
        (static,) = bag.topics["/tf_static"].connections
        assert static.ext.offered_qos_profiles[0].durability.name == "TRANSIENT_LOCAL"


def test_kiss_icp_recovers_the_path(tmp_path):
    pytest.importorskip("kiss_icp")
    from kiss_icp.config import load_config
    from kiss_icp.datasets.rosbag import RosbagDataset
    from kiss_icp.kiss_icp import KissICP

    options = {"seconds": 1.2, "every": 3, "images": False, "lidar_density": 0.2}
    truth = ta.synthetic.write_drive(tmp_path / "drive", **options)
    ta.convert(ta.open(truth.folder), tmp_path / "out", to="mcap", frames_per_file=30)
    scans, config = (
        RosbagDataset(tmp_path / "out" / ta.synthetic.DRIVE_SCENE, ""),
        load_config(None),
    )
    config.registration.max_num_threads, config.mapping.voxel_size = 1, 0.5
    odometry = KissICP(config)
    for number in range(len(scans)):
        points, times = scans[number]
        assert not len(times)  # or it would correct the motion again
        odometry.register_frame(points, times)
    first, last = truth.world_from_vehicle(np.array(scans.timestamps)[[0, -1]] * 1e6)
    expected = np.linalg.inv(first) @ last
    assert np.linalg.norm(expected[:3, 3]) > 4
    assert odometry.last_pose[:3, :3] == pytest.approx(expected[:3, :3], abs=0.02)
    assert odometry.last_pose[:3, 3] == pytest.approx(expected[:3, 3], abs=0.4)


def test_a_real_frame_keeps_its_lens_and_points(real_frame, tmp_path):
    topics, sample = read(ta.convert(real_frame, tmp_path, to="mcap").out), real_frame[0]
    ((_, info),), ((_, cloud),) = (
        topics["/camera/front_center/camera_info"],
        topics["/lidar/points"],
    )
    assert (info.distortion_model, info.width, info.height) == ("plumb_bob", 1920, 1208)
    assert [*info.k, *info.d] == [*sample.camera.matrix.flat, *sample.camera.distortion]
    assert np.allclose(read_points(cloud)["x"], sample.lidar("vehicle").xyz[:, 0])


def test_a_damaged_lidar_file_is_named_and_fails_the_run(drive_folder, tmp_path):
    folder = shutil.copytree(drive_folder, tmp_path / "drive")
    (damaged := sorted(folder.rglob("*_lidar_frontleft_*.npz"))[2]).write_bytes(b"PK")
    with pytest.raises(ta.FramesFailedError, match=damaged.name) as caught:
        ta.convert(ta.open(folder).select(camera="front_center"), tmp_path / "out", to="mcap")
    assert len(files_of(tmp_path / "out")) == caught.value.report.written > 20


def test_a_damaged_time_fails_its_frame_and_no_other(labelled_folder, tmp_path):
    folder = shutil.copytree(labelled_folder, tmp_path / "data")
    next(folder.rglob("*_camera_frontleft_*.json")).write_text("{")
    with pytest.raises(ta.FramesFailedError) as caught:
        ta.convert(ta.open(folder), tmp_path / "out", to="mcap", frames_per_file=4)
    report = caught.value.report
    assert (list(report.failed), report.written) == (["20181107_133258/front_left/400"], 5)


def test_ros_and_foxglove_each_get_their_name_of_the_fisheye_model(labelled):
    from tasnir_a2d2.export.ros_messages import camera_messages

    sample = next(sample for sample in labelled if sample.camera.model == "fisheye")
    infos = {m.topic.rpartition("/")[2]: m.content for m in camera_messages(sample, 0)[:-1]}
    models = {name: info.distortion_model for name, info in infos.items()}
    assert models == {"camera_info": "equidistant", "camera_info_foxglove": "kannala_brandt"}
    assert all([*info.d] == [*sample.camera.distortion] for info in infos.values())
