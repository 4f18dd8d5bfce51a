"""The jobs of a user, from end to end in Chromium."""

import re
import shlex

import cv2
import numpy as np
import pytest

import tasnir_a2d2 as ta
from tests.browser import driven_chromium
from tests.tasnir_a2d2.browser.client import serve
from tests.tasnir_a2d2.browser.conftest import MARKUP, write_field

expect = pytest.importorskip("playwright.sync_api").expect
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def chromium():
    with driven_chromium() as browser:
        yield browser


@pytest.fixture
def page(chromium):
    """A laptop's window. A script error, or a request to another host, fails the test."""
    page, errors, urls = chromium.new_page(viewport={"width": 1280, "height": 720}), [], []
    page.set_default_timeout(30_000)
    page.on("pageerror", lambda error: errors.append(error.stack))
    page.on("request", lambda request: urls.append(request.url))
    yield page
    page.close()
    assert not errors
    assert all(url.startswith("http://127.0.0.1:") for url in urls)


def expect_tiles(page, keys):
    expect(page.locator(".tile .caption")).to_have_text(keys)


def point_at(page, x, y):
    """Move the pointer to a place in the frame's image, given as shares of its size."""
    page.locator("#picture[src]").wait_for()
    box = page.evaluate("document.getElementById('picture').getBoundingClientRect().toJSON()")
    page.mouse.move(box["x"] + x * box["width"], box["y"] + y * box["height"])


def test_finding_frames_and_saving_the_selection(page, field, tmp_path):
    expected = [f"train/f{n:02}" for n in range(16, -1, -1) if n % 8]
    with serve(field) as server:
        page.goto(server.url)
        expect(page.locator(".tile")).to_have_count(60)
        page.keyboard.press("ArrowRight")
        expect_tiles(page, [f"train/f{n}" for n in range(60, 70)])
        page.fill("#where", "brigthness < 0.2")
        page.keyboard.press("Enter")
        expect(page.locator("#where-error")).to_contain_text("The nearest is 'brightness'")
        page.fill("#where", "bri")
        page.keyboard.press("Tab")
        page.keyboard.type("< 0.195\n")
        expect(page.locator("#count")).to_have_text("17 of 70 frames")
        page.locator("#class-list button", has_text=MARKUP).click()
        page.select_option("#sort", "brightness")
        expect_tiles(page, expected[::-1])
        page.click("#order")
        expect_tiles(page, expected)
        page.reload()
        expect_tiles(page, expected)

        page.click("#save")
        with page.expect_download() as download:
            page.get_by_text("Download keys.txt").click()
        download.value.save_as(saved := tmp_path / download.value.suggested_filename)
        assert saved.read_text().split() == expected
        _, where = shlex.split(page.locator("code", has_text="--where").inner_text())
        assert field.select(where=where).keys() == field.select(keys=saved).keys() == expected[::-1]
        page.keyboard.press("Escape")

        page.go_back()
        expect_tiles(page, expected[::-1])
        page.click("#clear")
        expect(page.locator("#count")).to_have_text("70 frames")
        box = page.locator("#histograms svg").first.bounding_box()
        page.mouse.move(box["x"] + 1, box["y"] + 20)
        page.mouse.down()
        page.mouse.move(box["x"] + 0.4 * box["width"], box["y"] + 20)
        page.mouse.up()
        expect(page.locator("#where")).to_have_value("brightness >= 0 and brightness < 0.35")
        expect(page.locator("#count")).to_have_text("30 of 70 frames")


def test_inspecting_a_frame(page, server, labelled):
    frames = labelled.select(camera="front_center")
    with_boxes = frames.select(has=["boxes", "lidar", "bus"])[0]
    page.goto(f"{server.url}#camera=front_center")
    page.click(f".tile[title='{with_boxes.key}']")
    expect(page.locator("#layers button")).to_have_text(
        ["Label", "Instances", "Lidar", "Boxes", "Depth"]
    )
    speed = page.locator("#details .row", has_text="speed (km/h)")
    expect(speed).to_contain_text(f"{3.6 * with_boxes.bus()['vehicle_speed']:.1f}")
    page.wait_for_function("() => document.querySelector('#above img').naturalWidth > 0")
    page.keyboard.press("3")
    expect(page.locator("#picture")).to_have_attribute("src", re.compile("layer=lidar"))

    # The pointer stays on its pixel while the wheel zooms.
    cars = (with_boxes.label() == labelled.taxonomy.index("Car")).astype(np.uint8)
    u, v = cv2.minMaxLoc(cv2.distanceTransform(np.pad(cars, 1), cv2.DIST_L2, 3)[1:-1, 1:-1])[3]
    point_at(page, (u + 0.5) / cars.shape[1], (v + 0.5) / cars.shape[0])
    expect(page.locator("#pointer strong")).to_have_text("Car")
    before = page.locator("#picture").bounding_box()
    page.mouse.wheel(0, -200)
    expect(page).to_have_url(re.compile("zoom=1.6"))
    page.reload()
    expect(page.locator("#layers [aria-pressed=true]")).to_have_text(["Label", "Lidar", "Boxes"])
    page.locator("#picture[src]").wait_for()
    after = page.locator("#picture").bounding_box()
    assert after["width"] == pytest.approx(before["width"] * np.exp(0.5), rel=0.01)
    places = [box["x"] + box["width"] * u / cars.shape[1] for box in (before, after)]
    assert places[0] == pytest.approx(places[1], abs=3)

    first = frames.keys().index(with_boxes.key)
    page.keyboard.press("ArrowRight")
    page.keyboard.press("n")
    expect(page.locator("#key")).to_have_text(frames[first + 2].key)
    page.keyboard.press("ArrowLeft")
    expect(page.locator("#place")).to_have_text(f"{first + 2} of {len(frames)}")
    page.keyboard.press("Escape")
    expect_tiles(page, frames.keys())


def test_playing_a_drive(page, drive_folder):
    dataset = ta.open(drive_folder)
    drive = dataset.drive()
    time = drive.start_us + 500_000
    with serve(dataset) as server:
        page.goto(server.url)
        page.get_by_role("link", name="Drive").click()
        expect(page.locator(".camera img")).to_have_count(6)
        page.goto(f"{server.url}#view=drive&t=0.5&where=timestamp_us >= {time}")
        mark = page.locator("#timeline .selected").first
        assert float(mark.get_attribute("x")) == pytest.approx(0.5, abs=0.034)
        for sample in drive.surround(time).values():
            expect(page.locator(f".camera[title='{sample.key}']")).to_contain_text(
                sample.camera_name
            )
        speed = drive.bus["vehicle_speed"].at(time)
        expect(page.locator("#timeline output").nth(1)).to_have_text(f"{3.6 * speed:.1f}")
        car = page.get_attribute("#car", "d")
        page.keyboard.press("ArrowRight")
        expect(page.locator("#clock")).to_contain_text("0.53 s")
        page.keyboard.press(" ")
        expect(page).to_have_url(re.compile(f"t={(drive.end_us - drive.start_us) / 1e6:.3f}"))
        assert page.get_attribute("#car", "d") != car
        sample = drive.surround(time)["rear_center"]
        page.goto(f"{server.url}#view=frame&key={sample.key}")
        page.click("#to-drive")
        page.click(f".camera[title='{sample.key}']")
        expect(page.locator("#key")).to_have_text(sample.key)


def test_damage_and_findings_are_shown_and_names_stay_text(page, tmp_path):
    name = "z<hr>&'#%41"
    dataset = write_field(tmp_path / "field", ["a", "b", "c", name])
    assert dataset[-1].key == f"train/{name}"
    broken = tmp_path / "field/train/rgb/b.png"
    broken.write_bytes(broken.read_bytes()[:45])
    with serve(dataset, report=ta.check(dataset, workers=1)) as server:
        page.goto(server.url)
        expect(page.locator(".tile p.error")).to_contain_text("b.png")
        expect(page.locator(".tile img")).to_have_count(3)
        page.get_by_role("button", name="NDVI").click()  # the frame opens with the grid's layer
        page.locator(".tile", has_text=name).click()
        expect(page.locator("#key")).to_have_text(f"train/{name}")
        expect(page.locator("#picture")).to_have_attribute("src", re.compile("layer=ndvi"))
        point_at(page, 0.1, 0.5)
        expect(page.locator("#pointer strong")).to_have_text(MARKUP)
        expect(page.locator("#pointer")).to_contain_text(f"NDVI{(210 - 9) / (210 + 9):.3f}")

        page.get_by_role("link", name="Findings").click()
        page.locator("#findings a", has_text="train/b").first.click()
        expect(page.locator("#picture-error")).to_contain_text("b.png")
        expect(page.locator("#details .finding").first).to_contain_text("broken")
        page.keyboard.press("Escape")
        page.locator("#finding-list button", has_text="error").click()
        expect_tiles(page, ["train/b"])
        page.click("#save")
        expect(page.locator("#selection")).to_contain_text("--where \"key = 'train/b'\"")
        assert page.evaluate("window.hacked") is None
        assert not page.locator("img[src=x], hr").count()


def test_the_worst_prediction_comes_first(page, tmp_path):
    dataset = write_field(tmp_path / "field", [f"f{number}" for number in range(6)])
    (tmp_path / "masks/train").mkdir(parents=True)
    for number in range(1, 6):  # plants in four columns, which is right for frame 4
        mask = np.tile((np.arange(16) < 4).astype(np.uint8), (12, 1))
        cv2.imwrite(tmp_path / f"masks/train/f{number}.png", mask)
    with serve(dataset, predictions=tmp_path / "masks") as server:
        page.goto(server.url)
        expect_tiles(page, [f"train/f{number}" for number in (1, 2, 3, 5, 4)])
        expect(page.locator(".badge[title=score]").first).to_have_text("miou 52.5")  # 1/4 and 12/15
        page.locator(".tile").first.click()
        expect(page.locator("#layers [aria-pressed=true]")).to_have_text(["Errors"])
        point_at(page, 2.5 / 16, 0.5)
        expect(page.locator("#pointer")).to_contain_text(f"soilpixel2, 6predicted{MARKUP}")
        shown = cv2.imdecode(np.frombuffer(page.locator("#picture").screenshot(), "u1"), 1)
        is_red = shown[5, shown.shape[1] * np.arange(1, 32, 2) // 32, 2] > 150
        assert np.flatnonzero(is_red).tolist() == [1, 2, 3]
        page.keyboard.press("Escape")
        page.fill("#where", "score > 80")
        page.keyboard.press("Enter")
        expect_tiles(page, ["train/f3", "train/f5", "train/f4"])
