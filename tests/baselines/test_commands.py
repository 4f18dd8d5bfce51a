import json
import shutil

import cv2
import numpy as np
import pytest
from PIL import Image

import tasnir_a2d2 as ta
from tests.baselines.support import write_masks


def read(file):
    return np.asarray(Image.open(file))


def test_predicted_masks_score_as_the_checkpoint_does(a2d2, run, shapes_folder, tmp_path):
    assert (
        "11 frames"
        in a2d2("predict", shapes_folder, "--checkpoint", run.out, "-o", tmp_path).stdout
    )
    assert read(tmp_path / "masks/test/08.png").shape == (48, 64)
    assert read(tmp_path / "overlays/test/08.jpg").shape == (48, 64, 3)
    direct, from_masks = (
        json.loads(a2d2("evaluate", shapes_folder, "--json", *how).stdout)
        for how in (["--checkpoint", run.out], ["--predictions", tmp_path])
    )
    assert (direct["split"], direct["frames"]) == ("test", 3)
    assert direct["miou"] > 80
    assert direct["confusion"] == from_masks["confusion"]
    table = a2d2(
        "evaluate", shapes_folder, "--predictions", tmp_path, "--score-classes", "brick"
    ).stdout
    assert f"mIoU            {direct['iou']['brick']:.2f}" in table and "grass" not in table


def test_training_frames_are_refused_unless_asked_for(run, shapes):
    with pytest.raises(ta.RequestError, match="trained on 6 of these 11"):
        ta.evaluate(shapes, run, split="all")
    scores = ta.evaluate(shapes.select(split="train"), run, allow_training_frames=True)
    assert (scores.split, scores.frames) == ("train", 6)


def test_other_classes_are_refused_unless_matched_by_name(run, shapes, tmp_path):
    reordered = shapes.relabeled(ta.Taxonomy("other", ("brick", "water", "grass")))
    with pytest.raises(ta.RequestError, match="--allow-other-classes"):
        ta.evaluate(reordered, run)
    assert ta.evaluate(reordered, run, allow_other_classes=True).iou == ta.evaluate(shapes, run).iou
    ta.predict(shapes, tmp_path, checkpoint=run, overlays=False)
    with pytest.raises(ta.RequestError, match="lists other classes"):
        ta.evaluate(reordered, predictions=tmp_path)


def test_any_size_without_labels(run, shapes, tmp_path):
    (photos := tmp_path / "photos").mkdir()
    (photos / "dataset.toml").write_text('image = "{id}.png"')
    sizes = {"dot": (1, 1), "strip": (131, 7), "large": (256, 192)}
    for name, size in sizes.items():
        Image.fromarray(shapes[0].image()).resize(size).save(photos / f"{name}.png")
    ta.predict(ta.open(photos), tmp_path / "out", checkpoint=run)
    masks = {file.stem: read(file) for file in (tmp_path / "out/masks").rglob("*.png")}
    assert {name: mask.shape[::-1] for name, mask in masks.items()} == sizes
    assert (masks["large"][2::4, 2::4] == shapes[0].label()).mean() > 0.85


def test_blur_removes_the_detail_of_a_class_and_leaves_the_rest(run, shapes, tmp_path):
    ta.predict(shapes, tmp_path, checkpoint=run, blur="brick", limit=1)
    key, image = shapes[0].key, shapes[0].image()
    found, result = read(tmp_path / f"masks/{key}.png") == 2, read(tmp_path / f"blurred/{key}.png")
    far = cv2.dilate(found.astype(np.uint8), np.ones((9, 9))) == 0
    assert far.any() and (result[far] == image[far]).all()
    before, after = (np.abs(cv2.Laplacian(a, cv2.CV_32F))[found].mean() for a in (image, result))
    assert after < before / 10
    with pytest.raises(ta.RequestError, match="water, grass, brick"):
        ta.predict(shapes, tmp_path, checkpoint=run, blur="face")


def with_palette(label):
    picture = Image.fromarray(label)
    picture.putpalette(np.random.default_rng(0).bytes(768))
    return picture


@pytest.mark.parametrize("form", ["grey", "16 bits", "rgb ids", "palette", "colours", "quantized"])
def test_another_tools_masks_named_by_id(shapes, tmp_path, form):
    picture = {
        "grey": Image.fromarray,
        "16 bits": lambda label: Image.fromarray(label.astype(np.uint16)),
        "rgb ids": lambda label: Image.fromarray(label).convert("RGB"),
        "palette": with_palette,
        "colours": lambda label: Image.fromarray(shapes.taxonomy.palette[label]),
        "quantized": lambda label: Image.fromarray(shapes.taxonomy.palette[label]).quantize(),
    }[form]
    write_masks(tmp_path, shapes, lambda sample: sample.key.split("/")[1], picture)
    assert ta.evaluate(shapes, predictions=tmp_path).miou == 100


def test_masks_may_be_named_after_a2d2s_images(labelled, labelled_folder, tmp_path):
    def image_name(sample):
        pattern = f"*/{sample.scene}/camera/*_{sample.camera_name}/*{sample.frame_number:09d}.png"
        return next(labelled_folder.glob(pattern)).stem

    frames = labelled.select(split="test", has=["image", "label"])[:2]
    assert ta.evaluate(frames, predictions=write_masks(tmp_path, frames, image_name)).miou == 100


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda file: shutil.move(file, file.parents[1] / "val"), "no mask for test/09"),
        (lambda file: file.write_bytes(b""), r"09\.png: is empty"),
        (
            lambda file: Image.new("L", (32, 24)).save(file),
            r"09\.png: is 32x24, but the label is 64x48",
        ),
        (lambda file: Image.new("L", (64, 48), 3).save(file), r"09\.png: has values .*: 3"),
    ],
)
def test_a_bad_mask_is_an_error_not_a_better_score(shapes, tmp_path, damage, message):
    damage(write_masks(tmp_path, shapes) / "test/09.png")
    with pytest.raises(ta.Error, match=message):
        ta.evaluate(shapes, predictions=tmp_path)


def test_evaluate_needs_one_thing_to_score(a2d2, shapes_folder):
    assert (
        "either --checkpoint or --predictions" in a2d2("evaluate", shapes_folder, status=2).stderr
    )


def test_the_title_says_why_frames_were_skipped(write_frames, tmp_path):
    data = write_frames(["test/0", "test/1", "test/2"], folders="{split}/")
    masks = write_masks(tmp_path / "masks", ta.open(data))
    (data / "test/1_label.png").unlink()
    result = ta.evaluate(ta.open(data), predictions=masks)
    title = "IoU in percent on 2 frames of test (1 skipped for a missing label)"
    assert str(result).startswith(f"{title}\n\nclass     IoU  pixels\nsoil   100.00")
    assert repr(result) == "<Evaluation: mIoU 100.00 over 2 of 2 classes>"
