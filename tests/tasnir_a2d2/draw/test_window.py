"""The real window, on a virtual screen, driven by real key presses."""

import os
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager

import numpy as np
import pytest
from PIL import ImageGrab

import tasnir_a2d2 as ta
from tasnir_a2d2.draw.moments import Playback
from tasnir_a2d2.draw.overlays import SENSORS
from tasnir_a2d2.draw.window_content import Viewer

PANEL_LEFT = 940


@pytest.fixture(scope="module")
def display():
    pytest.importorskip("open3d", exc_type=ImportError)
    if not (shutil.which("Xvfb") and shutil.which("xdotool")):
        pytest.skip("needs Xvfb and xdotool")
    command = ["Xvfb", "-displayfd", "1", "-screen", "0", "1400x900x24", "-nolisten", "tcp"]
    command.append("-noreset")  # a server that resets after each client refuses the next one
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        yield f":{server.stdout.readline().strip()}"
        server.terminate()


@contextmanager
def window(display, source):
    environment = {**os.environ, "DISPLAY": display}

    def press(key):
        subprocess.run(
            ["xdotool", "mousemove", "300", "300", "key", key], env=environment, check=True
        )

    viewer = subprocess.Popen(
        [sys.executable, "-m", "tasnir_a2d2", "visualize", source], env=environment
    )
    try:
        yield press
        press("q")
        assert viewer.wait(60) == 0
    finally:
        viewer.kill()
        viewer.wait()


def wait_for(display, condition):
    """The screen, once it meets the condition and stands still: a grab may catch it half drawn."""
    before = None
    for _ in range(600):
        screen = np.asarray(ImageGrab.grab(xdisplay=display)).astype(int)
        if np.array_equal(screen, before) and condition(screen):
            return screen
        before = screen
        time.sleep(0.1)
    pytest.fail("the window never showed it")


def count(screen, color):
    return int((abs(screen[:, :PANEL_LEFT] - color).max(axis=2) <= 2).sum())


def is_colorful(screen):
    return (np.ptp(screen[:, :PANEL_LEFT], axis=2) > 100).sum() > 3000


def shows(screen, panel):
    """Whether the window, which is in the middle of the screen, has this side panel."""
    return abs(screen[50:850, PANEL_LEFT : PANEL_LEFT + 440] - panel).max() < 60


def test_keys_change_the_colouring_and_the_frame(display, labelled, labelled_folder):
    with window(display, labelled_folder) as press:
        by_depth = wait_for(display, is_colorful)
        assert shows(by_depth, Viewer(Playback.of_3d_frames(labelled), "depth").content().panel)
        assert count(by_depth, (64, 200, 255)) > 50  # the frustum
        assert count(by_depth, (255, 214, 10)) > 50  # the boxes' fronts
        assert count(by_depth, SENSORS["rear_right"]) == 0
        press("c")
        press("c")
        by_sensor = wait_for(display, lambda screen: count(screen, SENSORS["rear_right"]) > 300)
        press("n")
        wait_for(display, lambda screen: (screen != by_sensor).mean() > 0.01)
        press("Left")
        wait_for(display, lambda screen: (screen != by_sensor).mean() < 0.002)  # names overlap
        press("b")  # the names of the boxes are white
        wait_for(display, lambda s: (s.min(2) > 200).sum() < (by_sensor.min(2) > 200).sum() - 300)


def test_a_drive_shows_points_behind_the_car_too_and_plays(display, drive_folder):
    with window(display, drive_folder) as press:
        first = wait_for(display, lambda screen: is_colorful(screen[700:]))  # below the car
        press("space")
        titles = set()
        for _ in range(300):
            titles.add(ImageGrab.grab((PANEL_LEFT, 50, 1380, 90), xdisplay=display).tobytes())
            if len(titles) > 3:
                break
            time.sleep(0.1)
        assert len(titles) > 3
        press("space")
        wait_for(
            display, lambda screen: (screen[660:, PANEL_LEFT:] == first[660:, PANEL_LEFT:]).all()
        )


def test_the_panel_has_the_camera_image_and_a_legend_of_the_points(labelled):
    viewer = Viewer(Playback.of_3d_frames(labelled), "class")
    content, sample = viewer.content(), labelled.select(has="lidar")[0]
    assert [name for name, *_ in content.names] == [box.category for box in sample.boxes()]
    swatches = content.panel[340:640].reshape(-1, 3)
    for color in np.unique(content.points[1], axis=0):
        assert (swatches == color).all(axis=1).sum() >= 15 * 15
    viewer.next_coloring()
    image = sample.resized(width=424, height=267).image().astype(int)
    assert np.median(abs(viewer.content().panel[73:340, 8:432] - image)) == 0


def test_a_ply_cloud_opens(display, labelled, tmp_path):
    ta.project(labelled[:1], tmp_path, kind="points", color="depth")
    with window(display, next(tmp_path.rglob("*.ply"))):
        wait_for(display, is_colorful)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not use DISPLAY")
@pytest.mark.parametrize("stale", [False, True])
def test_without_a_display_it_points_to_a_picture(a2d2, labelled_folder, monkeypatch, stale):
    monkeypatch.setitem(sys.modules, "open3d", None)
    monkeypatch.delenv("DISPLAY", raising=False)
    if stale:
        monkeypatch.setenv("DISPLAY", str(labelled_folder / "no-such-socket"))
    assert "-o x.png" in a2d2("visualize", labelled_folder, status=1).stderr


def test_without_a_vulkan_driver_it_says_what_to_install(display, labelled_folder):
    if pytest.importorskip("open3d").__version__.startswith("0.19"):
        pytest.skip("this Open3D draws with OpenGL")
    command = [sys.executable, "-m", "tasnir_a2d2", "visualize", labelled_folder]
    environment = {**os.environ, "DISPLAY": display, "VK_ICD_FILENAMES": os.devnull}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)
    assert result.returncode == 1 and "mesa-vulkan-drivers" in result.stderr
