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
from tasnir_a2d2.draw.overlays import SENSORS


@pytest.fixture(scope="module")
def display():
    pytest.importorskip("open3d", exc_type=ImportError)
    if not (shutil.which("Xvfb") and shutil.which("xdotool")):
        pytest.skip("needs Xvfb and xdotool")
    command = ["Xvfb", "-displayfd", "1", "-screen", "0", "1400x900x24", "-nolisten", "tcp"]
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
    return int((abs(screen - color).max(axis=2) <= 2).sum())


def is_colorful(screen):
    return (np.ptp(screen, axis=2) > 100).sum() > 3000


def test_keys_change_the_colouring_and_the_frame(display, labelled_folder):
    with window(display, labelled_folder) as press:
        by_depth = wait_for(display, is_colorful)
        assert count(by_depth, (64, 200, 255)) > 50  # the frustum
        assert count(by_depth, (255, 214, 10)) > 50  # the boxes' fronts
        assert count(by_depth, SENSORS["rear_right"]) == 0
        press("c")
        press("c")
        by_sensor = wait_for(display, lambda screen: count(screen, SENSORS["rear_right"]) > 300)
        press("n")
        wait_for(display, lambda screen: (screen != by_sensor).mean() > 0.01)
        press("Left")
        wait_for(display, lambda screen: (screen == by_sensor).all())


def test_a_drive_shows_points_behind_the_car_too(display, drive_folder):
    with window(display, drive_folder):
        wait_for(display, lambda screen: is_colorful(screen[700:]))  # the rows below the car


def test_a_ply_cloud_opens(display, labelled, tmp_path):
    ta.project(labelled[:1], tmp_path, kind="points", color="depth")
    with window(display, next(tmp_path.rglob("*.ply"))):
        wait_for(display, is_colorful)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not use DISPLAY")
def test_without_a_display_it_points_to_a_picture(a2d2, labelled_folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "open3d", None)
    monkeypatch.delenv("DISPLAY", raising=False)
    monkeypatch.delenv("WAYLAND_DISPLAY", raising=False)
    assert "-o x.png" in a2d2("visualize", labelled_folder, status=1).stderr
