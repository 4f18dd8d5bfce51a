import collections
import json
import resource
import shutil
import signal
import subprocess
import sys

import cv2
import numpy as np
import pytest

import tasnir_a2d2 as ta
from tests.browser import chromium
from tests.support import edit_json, file_of

CAR = "/world/vehicle"
PAGE = """<video muted src="x.mp4"></video><script>
const video = document.querySelector("video");
const say = text => console.log("RESULT " + text);
video.onended = () => { say(`played ${video.duration} s`); window.close(); };
video.onerror = () => { say("error"); window.close(); };
video.play();</script>"""


@pytest.fixture(scope="module")
def video(a2d2, drive_folder, tmp_path_factory):
    pytest.importorskip("av")
    path = tmp_path_factory.mktemp("video") / "x.mp4"
    a2d2("visualize", drive_folder, "--start", 0.4, "--end", 0.8, "-o", path)
    return path


def test_the_video_of_a_drive_has_a_frame_for_each_sweep(video):
    with pytest.importorskip("av").open(video) as file:
        frames = [frame.to_ndarray(format="rgb24").astype(int) for frame in file.decode()]
    assert len(frames) == 4
    assert np.abs(frames[0] - frames[-1]).mean() > 3


def test_the_video_plays_in_a_browser(video, tmp_path):
    (page := video.with_suffix(".html")).write_text(PAGE)
    command = ["timeout", "120", *chromium(tmp_path), "--enable-logging=stderr", page.as_uri()]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as browser:
        line = next((line for line in browser.stderr if "RESULT" in line), "")
        browser.terminate()
    assert "RESULT played 0.4 s" in line


def test_a_damaged_frame_is_left_out_of_a_video(a2d2, labelled, labelled_folder, tmp_path):
    av = pytest.importorskip("av")
    source = shutil.copytree(labelled_folder, tmp_path / "data")
    broken = file_of(source, labelled[0].key, "label", ".png")
    broken.write_bytes(b"")
    result = a2d2("visualize", source, "--limit", 3, "-o", tmp_path / "x.mp4", status=1)
    assert broken.name in result.stderr
    with av.open(tmp_path / "x.mp4") as video:
        assert len(list(video.decode())) == 2


def test_rerun_reads_cameras_cloud_track_and_signals(a2d2, drive_folder, tmp_path):
    rerun = pytest.importorskip("rerun")
    a2d2("visualize", drive_folder, "--start", 0.4, "--end", 0.8, "-o", tmp_path / "x.rrd")
    rows = collections.Counter()
    for chunk in rerun.chunk.RrdReader(tmp_path / "x.rrd").stream():
        if chunk.is_static or "time" in chunk.timeline_names:
            rows[chunk.entity_path] += chunk.num_rows
    assert rows["/world/vehicle"] == rows["/world/vehicle/lidar"] == 4
    assert rows["/world/vehicle/rear_center/image"] == 4
    assert rows["/bus/vehicle_speed"] == pytest.approx(20, abs=2)  # 50 Hz
    assert rows["/world/track"] == 1


class Replay:
    """What Rerun's viewer shows of a recording, which ignores a Clear of a JPEG image."""

    def __init__(self, path, timeline):
        import rerun

        self.rows = collections.defaultdict(list)
        for chunk in rerun.chunk.RrdReader(path).stream():
            if timeline in chunk.timeline_names:
                batch = chunk.to_record_batch()
                times = batch[timeline].cast("int64").to_pylist()
                parts = [name for name in batch.schema.names if ":" in name]
                rows = batch.select(parts).to_pylist()
                self.rows[chunk.entity_path] += zip(times, rows, strict=True)

    def latest(self, entity, part, time, *, clears=True):
        names = {part, "Clear:is_recursive"} if clears else {part}
        rows = [row for row in self.rows[entity] if row[0] <= time and names & row[1].keys()]
        return max(rows, key=lambda row: row[0])[1].get(part) if rows else None

    def has_image(self, camera, time):
        blobs = self.latest(f"{CAR}/{camera}/image", "EncodedImage:blob", time, clears=False)
        return bool(blobs) and cv2.imdecode(np.uint8(blobs[0]), cv2.IMREAD_COLOR).any()

    def count(self, entity, time):
        return len(self.latest(f"{CAR}/{entity}", "Points3D:positions", time) or ())


def test_each_frame_of_a_recording_shows_only_its_own_data(a2d2, labelled_folder, tmp_path):
    pytest.importorskip("rerun")
    folder = shutil.copytree(labelled_folder, tmp_path / "data")
    for path in folder.rglob("*_camera_frontcenter_000000730.png"):
        path.unlink()
    for path in folder.rglob("*_lidar_frontcenter_000000250.npz"):
        path.write_bytes(b"")
    result = a2d2("visualize", folder, "-o", tmp_path / "x.rrd", status=1)
    assert "000000250.npz" in result.stderr
    replay, dataset = Replay(tmp_path / "x.rrd", "frame"), ta.open(folder)
    assert len(dataset.cameras) == 2
    for frame, sample in enumerate(dataset):
        has = set(sample.modalities) - ({"lidar"} if sample.frame_number == 250 else set())
        assert replay.latest("/key", "TextDocument:text", frame) == [sample.key]
        shown = [camera for camera in dataset.cameras if replay.has_image(camera, frame)]
        assert shown == [sample.camera_name] * ("image" in has)
        assert replay.count("lidar", frame) == (len(sample.lidar()) if "lidar" in has else 0)
        boxes = len(sample.boxes()) if "boxes" in has else 0
        assert replay.count("boxes/names", frame) == boxes
        assert len(replay.latest(f"{CAR}/boxes", "LineStrips3D:strips", frame) or ()) == 12 * boxes


def test_what_drops_out_of_a_drive_leaves_the_recording(a2d2, drive_folder, tmp_path):
    pytest.importorskip("rerun")
    folder = shutil.copytree(drive_folder, tmp_path / "data")
    gap = ta.open(folder).select(start=0.45, end=0.75)
    first, last = gap.timestamps_us.min(), gap.timestamps_us.max()
    for key in gap.select(camera="front_left").keys():  # noqa: SIM118
        file_of(folder, key, "camera", ".json").unlink()
    for key in gap.select(camera="side_right").keys():  # noqa: SIM118
        file_of(folder, key, "camera", ".png").write_bytes(b"")

    def interrupt(bus):
        for entry in bus.values():
            entry["values"] = [pair for pair in entry["values"] if not first < pair[0] < last]

    edit_json(next(folder.rglob("*_bus_signals.json")), interrupt)
    a2d2("visualize", folder, "-o", tmp_path / "x.rrd", status=1)
    replay = Replay(tmp_path / "x.rrd", "time")
    for seconds, is_there in (0.35, True), (0.65, False), (0.95, True):
        time = seconds * 1e9
        assert replay.has_image("rear_center", time)
        assert replay.has_image("front_left", time) == is_there
        assert replay.has_image("side_right", time) == is_there
        assert np.isfinite(replay.latest("/bus/vehicle_speed", "Scalars:scalars", time)) == is_there
        assert bool(replay.latest(CAR, "Transform3D:translation", time)) == is_there
        assert bool(replay.latest("/world/track", "LineStrips3D:strips", time)) == is_there


def test_a_recording_is_refused_while_rerun_is_switched_off(labelled, tmp_path, monkeypatch):
    pytest.importorskip("rerun")
    monkeypatch.setenv("RERUN", "off")
    with pytest.raises(ta.RequestError, match="RERUN"):
        ta.visualize(labelled, tmp_path / "x.rrd")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("ending", "share"),
    [("rrd", 0.1), ("rrd", 0.99), ("mp4", 0.1), ("mp4", 0.999), ("png", 0.5), ("geojson", 0.5)],
)
def test_a_full_disk_keeps_the_earlier_file(a2d2, drive_folder, tmp_path, ending, share):
    pytest.importorskip({"rrd": "rerun", "mp4": "av"}.get(ending, "json"))
    out = tmp_path / f"x.{ending}"
    arguments = ["visualize", drive_folder, "--start", "0.4", "--end", "0.6", "-o", out]
    a2d2(*arguments)
    earlier = out.read_bytes()
    room = int(share * len(earlier))
    result = subprocess.run(  # in its own process, in case it hangs
        [sys.executable, "-B", "-m", "tasnir_a2d2", *arguments],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room)),
        capture_output=True, text=True, timeout=120, check=False,
    )  # fmt: skip
    assert result.returncode == 1
    assert result.stderr.endswith(f"Error: {out}: cannot be written: File too large\n")
    assert list(tmp_path.iterdir()) == [out] and out.read_bytes() == earlier


def test_a_full_disk_stops_a_recording_early(labelled, tmp_path, monkeypatch):
    pytest.importorskip("rerun")
    drawn = []
    monkeypatch.setattr("tasnir_a2d2.draw.recording._image", lambda s: drawn.append(s) or [])
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    ta.visualize(labelled[0], tmp_path / "x.rrd")  # so that nothing is imported under the limit
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(ta.Error, match="cannot be written"):
            ta.visualize(labelled[[0] * 1000], tmp_path / "x.rrd")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert len(drawn) < 50


@pytest.mark.parametrize(("ending", "library"), [("rrd", "rerun"), ("mp4", "av")])
def test_ctrl_c_keeps_the_earlier_file(labelled, tmp_path, monkeypatch, ending, library):
    pytest.importorskip(library)
    read = ta.Sample.lidar

    def interrupted(sample, frame=None):
        if sample.key == labelled[-1].key:
            signal.raise_signal(signal.SIGINT)
        return read(sample, frame)

    monkeypatch.setattr(ta.Sample, "lidar", interrupted)
    (out := tmp_path / f"x.{ending}").write_text("earlier")
    with pytest.raises(KeyboardInterrupt):
        ta.visualize(labelled[[0] * 13 + [-1]], out)
    assert list(tmp_path.iterdir()) == [out] and out.read_text() == "earlier"


def test_the_track_as_geojson(a2d2, drive_folder, drive_truth, tmp_path):
    a2d2("visualize", drive_folder, "-o", tmp_path / "x.geojson")
    feature = json.loads((tmp_path / "x.geojson").read_text())
    assert (feature["type"], feature["geometry"]["type"]) == ("Feature", "LineString")
    line, span = feature["geometry"]["coordinates"], feature["properties"]
    true = drive_truth.bus(np.array([span["start_us"], span["end_us"]]))
    ends = np.column_stack([true["longitude_degree"], true["latitude_degree"]])
    np.testing.assert_allclose([line[0], line[-1]], ends, rtol=0, atol=2e-6)


def test_rerun_has_the_segmentation_with_its_class_names(labelled, tmp_path):
    rerun = pytest.importorskip("rerun")
    sample = labelled.select(has="label")[0]
    path = ta.visualize(sample, tmp_path / "x.rrd")
    entity = f"{CAR}/{sample.camera_name}/label"
    (ids,) = Replay(path, "frame").latest(entity, "SegmentationImage:buffer", 0)
    np.testing.assert_array_equal(ids, sample.undistorted().label().ravel())
    chunks = [c for c in rerun.chunk.RrdReader(path).stream() if c.entity_path == "/"]
    static = str([chunk.to_record_batch().to_pylist() for chunk in chunks])
    assert f"'id': 3, 'label': '{sample.taxonomy.names[3]}'" in static
