import collections
import json
import shutil
import subprocess

import numpy as np
import pytest

from tests.browser import chromium
from tests.support import file_of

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


def test_the_track_as_geojson(a2d2, drive_folder, drive_truth, tmp_path):
    a2d2("visualize", drive_folder, "-o", tmp_path / "x.geojson")
    feature = json.loads((tmp_path / "x.geojson").read_text())
    assert (feature["type"], feature["geometry"]["type"]) == ("Feature", "LineString")
    line, span = feature["geometry"]["coordinates"], feature["properties"]
    true = drive_truth.bus(np.array([span["start_us"], span["end_us"]]))
    ends = np.column_stack([true["longitude_degree"], true["latitude_degree"]])
    np.testing.assert_allclose([line[0], line[-1]], ends, rtol=0, atol=2e-6)
