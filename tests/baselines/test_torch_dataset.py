import numpy as np
import pytest

pytest.importorskip("torch")

import torch
from torch.utils.data import DataLoader

import tasnir_a2d2 as ta
from baselines.augmentation import Augmentation
from baselines.pixels import MEAN, STD
from baselines.torch_dataset import TorchDataset, collate, normalised

GEOMETRY_ONLY = {"brightness": 0, "contrast": 0}


def levels(image):
    channels = len(image)
    return (image.permute(1, 2, 0).numpy() * STD[:channels] + MEAN[:channels]) * 255


def test_without_augmentation_an_item_is_the_frame(shapes):
    item, sample = TorchDataset(shapes, nir=True)[2], shapes[2]
    assert item["key"] == sample.key
    assert levels(item["image"]) == pytest.approx(
        np.dstack([sample.image(), sample.nir()]), abs=1e-3
    )
    assert item["label"].dtype == torch.int64
    assert (item["label"].numpy() == sample.label()).all()


def test_sixteen_bits_give_the_same_values(shapes):
    image = shapes[0].image()
    torch.testing.assert_close(
        normalised(image * np.uint16(257), 1.2, 0.8), normalised(image, 1.2, 0.8)
    )


def test_brightness_scales_and_contrast_pivots_on_the_mean():
    pixels = np.array([[[50] * 3, [150] * 3]], np.uint8)
    assert levels(normalised(pixels, brightness=2))[0, :, 0] == pytest.approx([100, 255], abs=1e-3)
    assert levels(normalised(pixels, contrast=0.5))[0, :, 0] == pytest.approx([75, 125], abs=1e-3)


def test_image_and_label_move_together_cached_or_not(shapes):
    augment = Augmentation((40, 32), (0.4, 2.5), rare_crops=0.5, **GEOMETRY_ONLY)
    plain, cached = (TorchDataset(shapes, augment, cache=cache) for cache in (False, True))
    for seed in range(30):
        item, same = (d.item(seed % 11, np.random.default_rng(seed)) for d in (plain, cached))
        assert torch.equal(item["image"], same["image"]) and torch.equal(
            item["label"], same["label"]
        )
        label, by_colour = item["label"].numpy(), 2 - levels(item["image"]).argmax(2)
        assert label.shape == (32, 40)
        assert (by_colour == label)[label != 255].mean() > 0.95


def test_rare_crops_find_the_small_class():
    label = np.zeros((400, 400), np.uint8)
    label[300:304, 100:104] = 1

    def hits(share):
        augment, random = Augmentation((32, 32), rare_crops=share), np.random.default_rng(0)
        crops = [augment.draw((400, 400), lambda: label, random).crop for _ in range(50)]
        return sum(label[c.top : c.top + 32, c.left : c.left + 32].any() for c in crops)

    assert hits(0) < 5 and hits(1) > 40


def test_workers_and_epochs_draw_differently_and_a_seed_repeats_them(shapes):
    items = TorchDataset(shapes[[0] * 4], Augmentation((32, 32)))

    def epochs():
        torch.manual_seed(0)
        loader = DataLoader(items, num_workers=2, collate_fn=collate)
        return [batch["image"].numpy().tobytes() for _ in range(2) for batch in loader]

    first = epochs()
    assert len(set(first)) == 8
    assert first == epochs()


def test_collate_pads_labels_with_ignore(shapes):
    narrow = shapes.cropped(left=0, top=0, width=20, height=48)
    batch = collate([TorchDataset(shapes)[0], TorchDataset(narrow)[0]])
    assert batch["image"].shape == (2, 3, 48, 64)
    assert (batch["label"][1, :, 20:] == 255).all()


def test_points_and_boxes_follow_the_crop_and_the_flip(labelled):
    frames = labelled.select(has=["image", "label", "lidar", "boxes"])
    items = TorchDataset(frames, Augmentation((400, 280), **GEOMETRY_ONLY), lidar=True, boxes=True)
    batch = collate([items.item(0, np.random.default_rng(seed)) for seed in range(6)])
    left = torch.tensor(frames[0].lidar().xyz[:, 1]).float()
    signs = [
        round(float((points[:, 1] * left).sum() / left.square().sum()))
        for points in batch["points"]
    ]
    assert set(signs) == {-1, 1}
    for n, sign in enumerate(signs):
        seen = batch["points_visible"][n]
        u, v = (batch["points_uv"][n][seen] + 0.5).long().T
        assert (batch["label"][n, v, u] == batch["point_labels"][n][seen]).float().mean() > 0.999
        box, solid, flat = frames[0].boxes()[0], batch["boxes"][n][0], batch["boxes_2d"][n][0]
        assert solid[[1, 6]].tolist() == pytest.approx(
            [sign * box.center[1], sign * box.yaw], abs=1e-4
        )
        inside = batch["points_uv"][n][box.contains(frames[0].lidar())]
        assert len(inside) and ((inside >= flat[:2] - 0.5) & (inside <= flat[2:] + 0.5)).all()


def test_the_gain_of_nir_varies_alone_and_saturates(shapes):
    items = TorchDataset(shapes, Augmentation(flip=False, **GEOMETRY_ONLY), nir=True)
    image, nir, gains = shapes[0].image(), shapes[0].nir(), []
    dark = (nir > 0) & (nir < 127)
    for seed in range(40):
        found = levels(items.item(0, np.random.default_rng(seed))["image"])
        gains.append(np.median(found[..., 3][dark] / nir[dark]))
        np.testing.assert_allclose(found[..., :3], image, atol=1e-3)
        np.testing.assert_allclose(found[..., 3], np.minimum(nir * gains[-1], 255), atol=0.05)
    assert 0.35 <= min(gains) < 0.45 and 1.7 < max(gains) <= 2


def test_depth_and_signals_follow_the_crop_the_zoom_and_the_flip(drive_folder, drive_truth):
    frames = ta.open(drive_folder).select(camera="front_center")[15:16]
    augment = Augmentation((160, 120), (0.5, 1.5))
    items = TorchDataset(frames, augment, lidar=True, depth=True, bus=True)
    batch = collate([items.item(0, np.random.default_rng(seed)) for seed in range(8)])
    true, left = drive_truth.bus(np.array([frames[0].timestamp_us])), frames[0].lidar().xyz[0, 1]
    signs = np.array([round(float(points[0, 1]) / left) for points in batch["points"]])
    assert set(signs) == {-1, 1}
    for name, sign in ("steering_wheel_angle", signs), ("vehicle_speed", abs(signs)):
        assert batch["bus"][name].numpy() == pytest.approx(sign * true[name], abs=0.01)
    for n, depth in enumerate(batch["depth"]):
        seen = batch["points_visible"][n]
        u, v = (batch["points_uv"][n][seen] + 0.5).long().T
        nearest = torch.zeros(120 * 160).scatter_reduce(
            0, v * 160 + u, batch["points"][n][seen, 0], "amin", include_self=False
        )
        assert seen.sum() > 50 and (depth.flatten() - nearest).abs().gt(1e-3).sum() <= 2
