"""What the server answers, compared with how the frames were made."""

import shlex
import shutil
import threading

import cv2
import numpy as np
import pytest

import tasnir_a2d2 as ta
from devkit.core.table import records
from tasnir_a2d2.browser import columns
from tasnir_a2d2.browser.thumbnails import ThumbnailCache
from tests.support import IMAGE_KEY, LIDAR_KEY, file_of
from tests.tasnir_a2d2.browser.client import ask, get, image, keys_of, serve
from tests.tasnir_a2d2.browser.conftest import MARKUP


def test_filters_order_and_histograms_match_the_known_frames(field):
    expected = [n for n in range(69, -1, -1) if n % 8 and 3 * n / 255 < 0.5]
    with serve(field) as server:
        query = {"class": MARKUP, "where": "brightness < 0.5 or false", "sort": "brightness"}
        answer = ask(server, "frames", **query, order="descending", histogram="brightness")
        assert keys_of(answer) == [f"train/f{n:02}" for n in expected]
        assert answer["classes"][1] == {"selected": len(expected), "all": 61}
        (histogram,) = answer["histograms"]
        below = [sum(3 * n / 255 < edge - 1e-9 for n in expected) for edge in histogram["edges"]]
        assert np.abs(np.diff(below) - histogram["selected"]).max() <= 1  # a value on an edge
        assert (sum(histogram["selected"]), sum(histogram["all"])) == (len(expected), 70)
        option, where = shlex.split(ask(server, "selection", **query)["option"])
        assert option == "--where"
        assert field.select(where=where).keys() == sorted(keys_of(answer))
        assert keys_of(ask(server, "frames", page=9)) == [f"train/f{n}" for n in range(60, 70)]
        place = ask(server, "place", key="train/f60")
        assert (place["page"], place["previous"], place["next"]) == (2, "train/f59", "train/f61")


def test_the_first_page_reads_no_frame_and_a_filter_reports_its_progress(field, monkeypatch):
    monkeypatch.setattr(columns, "_FEW_FRAMES", 0)
    may_go_on, read, tasks = threading.Event(), records.read_task, []

    def slow_read(*arguments):
        tasks.append(arguments)
        assert len(tasks) < 3 or may_go_on.wait(60)
        return read(*arguments)

    monkeypatch.setattr(records, "read_task", slow_read)
    with serve(field) as server:
        assert len(ask(server, "frames")["frames"]) == 60
        assert not tasks
        while b"16 of 70" not in (body := get(server, "frames", where="brightness > 0.8").body):
            assert b'"frames"' not in body
        may_go_on.set()
        assert keys_of(ask(server, "frames", where="brightness > 0.8")) == ["train/f69"]


def test_a_zoom_has_every_pixel_and_each_layer_changes_the_picture(
    server, labelled, labelled_folder
):
    sample = labelled[IMAGE_KEY]
    assert np.array_equal(image(server, key=IMAGE_KEY), sample.image())
    colors = image(server, key=IMAGE_KEY, layer="label", opacity=1)
    stored = cv2.imread(file_of(labelled_folder, IMAGE_KEY, "label", ".png"))
    is_sky = (stored == (255, 206, 135)).all(axis=2)
    assert is_sky.any()
    assert np.array_equal((colors == (135, 206, 255)).all(axis=2), is_sky)
    key = labelled.select(has=["boxes", "lidar", "label"])[0].key
    layers = ask(server, "frame", key=key)["layers"]
    assert layers == ["label", "instances", "lidar", "boxes", "depth"]
    pictures = [image(server, key=key, layer=name, side=320) for name in ["", *layers]]
    assert len({picture.tobytes() for picture in pictures}) == 6


def test_packs_and_tars_show_the_same_frames(server, labelled, labelled_folder, tmp_path):
    ta.convert(labelled.select(key=IMAGE_KEY), tmp_path / "pack", to="hdf5", workers=1)
    tar = shutil.make_archive(tmp_path / "all", "tar", labelled_folder)
    request = {"key": IMAGE_KEY, "layer": ["label"]}
    for source in tmp_path / "pack", tar:
        with serve(ta.open(source).select(key=IMAGE_KEY)) as other:
            assert keys_of(ask(other, "frames", where="share_sky > 0")) == [IMAGE_KEY]
            assert np.array_equal(image(other, **request), image(server, **request))
            assert image(other, "thumbnail", **request).shape == (242, 384, 3)


def test_real_frames_without_an_image_are_drawn(real):
    with serve(real) as server:
        assert all(image(server, "thumbnail", key=sample.key).std() > 10 for sample in real)
        frame = ask(server, "frame", key=LIDAR_KEY)
        assert (dict(frame["facts"])["lidar points"], len(frame["boxes"])) == (8196, 4)


def test_a_thumbnail_is_cached_until_its_file_changes(field, tmp_path, monkeypatch):
    with serve(field) as server:
        assert image(server, "thumbnail", key="train/f10").mean() == pytest.approx(30, abs=1)
        assert ["RGB", "30, 30, 30"] in ask(server, "pixel", key="train/f10")["values"]
        cv2.imwrite(tmp_path / "field/train/rgb/f10.png", np.full((12, 16, 3), 250, np.uint8))
        assert ["RGB", "250, 250, 250"] in ask(server, "pixel", key="train/f10")["values"]
        assert image(server, "thumbnail", key="train/f10").mean() == pytest.approx(250, abs=1)
    monkeypatch.setattr(ta.Sample, "image", None)
    with serve(field) as server:
        assert image(server, "thumbnail", key="train/f10").mean() == pytest.approx(250, abs=1)


def test_the_thumbnail_cache_keeps_its_bound_and_the_thumbnails_in_use(tmp_path, monkeypatch):
    monkeypatch.setenv("A2D2_CACHE", str(tmp_path))
    cache, drawn = ThumbnailCache(max_bytes=100_000), []
    for number in range(150):
        cache.get("in use", lambda: drawn.append(1) or bytes(2000))
        cache.get(number, lambda: bytes(2000))
        sizes = [path.stat().st_size for path in (tmp_path / "thumbnails").iterdir()]
        assert sum(sizes) <= 100_000
    assert sum(sizes) > 80_000
    assert len(drawn) == 1
    assert (tmp_path / "thumbnails").stat().st_mode & 0o077 == 0  # other users cannot see them


def test_a_function_is_scored_and_drawn_and_one_bad_frame_costs_one_tile(labelled):
    frames = labelled.select(has=["image", "lidar"])[:3]
    factors = dict(zip(frames.keys(), [0.9, np.nan, 0.5], strict=True))
    good, bad, worst = factors

    def depth(sample):
        return sample.depth() * factors[sample.key]

    with serve(frames, predictions=depth, task="depth", workers=2) as server:
        answer = ask(server, "frames")
        assert keys_of(answer) == [worst, good, bad]
        scores = [dict(frame["values"])["score"] for frame in answer["frames"]]
        assert scores == [pytest.approx(0.5, abs=1e-5), pytest.approx(0.1, abs=1e-5), None]
        assert ask(server, "frames", where="score < 1")["damaged"] == 1
        plain, errors = (image(server, "thumbnail", key=worst, layer=n) for n in ("", "errors"))
        assert not np.array_equal(plain, errors)
        assert b"NaN" in get(server, "thumbnail", key=bad, layer="errors").body


def test_only_the_chosen_scenes_are_read(labelled, monkeypatch, tmp_path):
    monkeypatch.setenv("A2D2_CACHE", str(tmp_path))
    monkeypatch.setattr(columns, "_FEW_FRAMES", -1)
    read, rows = records.read_task, []
    monkeypatch.setattr(records, "read_task", lambda *a: rows.extend(a[2][0]) or read(*a))
    query = {"class": "Sky", "sort": "share_sky", "histogram": "share_sky"}
    sky = {s.key: np.mean(s.label() == labelled.taxonomy.index("Sky")) for s in labelled}
    with serve(labelled) as server:
        assert ask(server, "frames", scene="none", **query)["total"] == 0
        first = labelled.select(has="bus")[0]
        fast = ask(server, "frames", scene=first.scene, sort="vehicle_speed")["frames"]
        speed = next(frame["values"][0][1] for frame in fast if frame["key"] == first.key)
        assert speed == pytest.approx(first.bus()["vehicle_speed"])
        rows.clear()
        for scenes in labelled.scenes[1:2], labelled.scenes[:2], ():
            frames = labelled.select(scene=scenes or None)
            answer = ask(server, "frames", scene=scenes, **query)
            assert keys_of(answer) == sorted(filter(sky.get, frames.keys()), key=sky.get)
            assert sum(answer["histograms"][0]["all"]) == len(frames)
            assert sorted(rows) == frames.rows.tolist()


@pytest.mark.parametrize("start", [{"every": 2}, {"split": "train"}, {"camera": "front_center"}])
def test_the_option_repeats_a_selection_from_a_part_of_the_data(labelled, start):
    query = {"where": f"key <> '{labelled[0].key}' or false"}
    with serve(labelled.select(**start)) as server:
        _, where = shlex.split(ask(server, "selection", **query)["option"])
        assert labelled.select(where=where).keys() == keys_of(ask(server, "frames", **query))
        assert where.startswith("key in ") == ("every" in start)


def test_the_option_says_when_it_needs_the_view(labelled):
    with serve(labelled.relabeled("cityscapes")) as server:
        ask(server, "frames", where="share_road > 0")
        assert "--taxonomy" in ask(server, "selection", where="share_road > 0")["note"]
        assert not ask(server, "selection", camera="front_center")["note"]


def test_a_typed_condition_cannot_undo_the_chosen_camera(server):
    response = get(server, "frames", camera="front_center", where="false) or (true")
    assert response.body.startswith(b"The condition 'false) or (true' is invalid")
