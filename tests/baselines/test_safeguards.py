"""What keeps a run or a score from being silently wrong."""

import pickle
import shutil
from itertools import product
from pathlib import Path

import cv2
import pytest

pytest.importorskip("torch")

import torch
from PIL import Image

import tasnir_a2d2 as ta
from baselines.models.layers import ConvUnit
from baselines.training.trainer import ProcessGroup


@pytest.fixture
def plan(monkeypatch, tmp_path):
    """The card and the validation frames of a run, without training."""
    monkeypatch.setattr("baselines.training.loop.fit", lambda card, _, val, *__: (card, val))
    return lambda dataset, **options: ta.train(dataset, tmp_path / "run", **options).card


def changed_copy(folder, to, pattern, change):
    for file in shutil.copytree(folder, to).glob(pattern):
        cv2.imwrite(str(file), change(cv2.imread(str(file), cv2.IMREAD_UNCHANGED)))
    return ta.open(to)


def test_a_finished_run_is_not_taken_for_one_on_other_data(shapes, shapes_folder, small, tmp_path):
    def train(dataset, left=0):
        view = dataset.cropped(left=left, top=0, width=40, height=40)
        return ta.train(view, tmp_path / "run", **small)

    assert train(shapes) == train(ta.open(shutil.copytree(shapes_folder, tmp_path / "moved")))
    with pytest.raises(ta.RequestError, match="geometry"):
        train(shapes, left=8)
    for kind in "rgb", "label":
        with pytest.raises(ta.RequestError, match="fingerprint"):
            train(changed_copy(shapes_folder, tmp_path / kind, f"*/*{kind}.png", lambda a: a[::-1]))


def test_equal_keys_are_a_leak_unless_the_pictures_differ(plan, shapes, shapes_folder, tmp_path):
    card, _ = plan(shapes)
    other = changed_copy(shapes_folder, tmp_path / "other", "*/*.png", lambda a: a[::-1])
    assert card.seen(other) == []

    def lossy(pixels):
        return cv2.imdecode(cv2.imencode(".jpg", pixels)[1], cv2.IMREAD_COLOR)

    copies = [changed_copy(shapes_folder, tmp_path / "lossy", "*/*rgb.png", lossy)]
    for n, view in enumerate([shapes, shapes.cropped(left=20, top=20, width=32, height=24)]):
        ta.convert(view, tmp_path / str(n), to="hdf5", workers=1)
        copies.append(ta.open(tmp_path / str(n)))
    assert [len(card.seen(copy)) for copy in copies] == [6, 6, 6]


@pytest.fixture
def scenes(tmp_path):
    """Two cameras and two frames in a test scene, and in the scene that `authors` cuts in two."""
    for scene, camera, number, kind in product(
        ("20181016_125231", "20181008_095521"),
        ("front_center", "side_left"),
        (100, 60000),
        ("camera", "label"),
    ):
        folder = tmp_path / "camera_lidar_semantic" / scene / kind / f"cam_{camera}"
        folder.mkdir(parents=True, exist_ok=True)
        name = f"{scene.replace('_', '')}_{kind}_{camera.replace('_', '')}_{number:09d}.png"
        Image.new("RGB", (16, 12), (255, 0, 0)).save(folder / name)
    return ta.open(tmp_path / "camera_lidar_semantic")


def test_other_cameras_of_a_training_scene_are_a_leak(plan, scenes):
    card, _ = plan(scenes, split="xmuda/train")
    with pytest.raises(ta.RequestError, match="trained on the scenes of 2 of these 2"):
        card.require_unseen(scenes.select(split="test", camera="side_left"))


def test_a_scheme_may_cut_a_scene_in_two(plan, scenes):
    validation = scenes.select(split="val")
    assert plan(scenes)[0].seen(validation) == []
    card, _ = plan(scenes.select(camera="front_center"), split="all")
    assert len(card.seen(validation)) == len(validation) == 2


@pytest.mark.parametrize("spelling", [Path, lambda path: path.replace("/", "\\")])
def test_validation_comes_from_the_same_file_however_it_is_spelt(plan, shapes, tmp_path, spelling):
    (tmp_path / "own.toml").write_text("train.keys = ['train/00']\nval.keys = ['train/01']")
    card, validation = plan(shapes, split=spelling(f"{tmp_path}/own.toml/train"))
    assert (card.frames, validation.keys()) == (("train/00",), ["train/01"])


def test_frames_of_mixed_sizes_run_as_in_training(plan, shapes_folder, tmp_path):
    for name, size in ("wide", (160, 48)), ("large", (128, 96)):
        mixed = changed_copy(
            shapes_folder,
            tmp_path / name,
            "*/0[19]_*.png",
            lambda a, size=size: cv2.resize(a, size, interpolation=cv2.INTER_NEAREST),
        )
        resized = plan(mixed.resized(width=32, height=24))[0].geometry
        assert {resized.input_size(sample) for sample in mixed} == {(32, 24)}
        assert plan(mixed)[0].geometry.input_size(mixed["test/09"]) == size


def test_a_network_of_undistorted_frames_never_sees_raw_ones(labelled, small, tmp_path):
    run = ta.train(labelled.undistorted(), tmp_path / "run", limit=1, validate_every=0, **small)
    network = ta.baselines.load_run(run, trust_model=True)
    by_default, asked = (
        ta.evaluate(frames, network, limit=1) for frames in (labelled, labelled.undistorted())
    )
    assert (by_default.matrix == asked.matrix).all()
    with pytest.raises(ta.RequestError, match="--undistort"):
        ta.predict(labelled, tmp_path / "out", checkpoint=network)
    with pytest.raises(ta.RequestError, match="--undistort"):
        network.labels(labelled[0])


def test_chosen_classes_beat_the_recipes_even_if_they_are_the_default(plan, labelled, tmp_path):
    ta.convert(
        labelled.select(split="train", has="label")[:1], tmp_path / "p", to="hdf5", workers=1
    )
    for frames in labelled, ta.open(tmp_path / "p"):
        views = frames, pickle.loads(pickle.dumps(frames)), frames.relabeled("a2d2-38")
        cards = [plan(view, recipe="a2d2-pspnet-r50", limit=1)[0] for view in views]
        assert [card.taxonomy.name for card in cards] == ["a2d2-18", "a2d2-18", "a2d2-38"]


def test_a_test_scene_is_trained_on_only_by_name(plan, labelled):
    scene = labelled.select(scene=labelled.select(split="test").scenes[0])
    with pytest.raises(ta.RequestError, match="--split authors/test"):
        plan(scene)
    assert plan(scene, split="test", limit=1)[0].split == "test"


def test_validation_leaves_out_what_was_excluded(plan, shapes):
    assert plan(shapes.select(exclude="val/06"))[1].keys() == ["val/07"]
    assert plan(shapes.select(split="train"), exclude="val/06")[1].keys() == ["val/07"]


def test_the_command_excludes_from_validation(a2d2, shapes_folder, plug_in, tmp_path):
    folder = shutil.copytree(shapes_folder, tmp_path / "data")
    (folder / "val" / "06_label.png").write_bytes(b"")
    (report := tmp_path / "report.json").write_text(
        a2d2("check", folder, "--json", "--workers", 1, status=1).stdout
    )
    options = "--split", "train", "--exclude", report, "--steps", 1, "--model", f"{plug_in}:small"
    result = a2d2("train", folder, "-o", tmp_path / "run", *options)
    assert "validation mIoU" in result.stdout and "06_label" not in result.stderr


def test_mistyped_keywords_and_paths_for_datasets_are_errors(shapes, tmp_path):
    with pytest.raises(TypeError, match="spilt"):
        ta.evaluate(shapes, predictions=tmp_path, spilt="val")
    for function, options in (ta.train, {}), (ta.evaluate, {}), (ta.predict, {"checkpoint": ""}):
        with pytest.raises(ta.RequestError, match=r"ta\.open"):
            function("data", tmp_path, **options)


@pytest.mark.parametrize(
    ("device", "size", "shared"), [("cuda", 4, True), ("cuda", 1, False), ("cpu", 4, False)]
)
def test_several_gpus_share_batch_norms(device, size, shared):
    unit = ConvUnit(3, 2)
    ProcessGroup(torch.device(device), size=size).sync_batch_norms(unit, batch_size=4)
    assert isinstance(unit.norm, torch.nn.SyncBatchNorm) == shared
    for side, learns in (1, False), (4, True):  # a pooled map has too few values
        unit.train()(torch.rand(1, 3, side, side))
        assert unit.norm.running_mean.any() == learns
