import numpy as np
import pytest

pytest.importorskip("torch")

import torch
from torch.utils.data import DataLoader

from baselines.torch_dataset import MEAN, STD, Augmentation, TorchDataset, collate, normalised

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
