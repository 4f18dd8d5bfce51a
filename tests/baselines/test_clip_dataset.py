import collections
import gc
import json
import pickle
import shutil
import tempfile

import numpy as np
import pytest

pytest.importorskip("torch")

import torch
from torch.utils.data import DataLoader

import tasnir_a2d2 as ta
from baselines.clip_dataset import ClipDataset
from baselines.torch_dataset import TorchDataset
from tests.support import file_of

CAMERAS = ["front_right", "front_left"]  # neither lacks a JSON, and the second starts later


@pytest.fixture(scope="module")
def small(drive_folder):
    return ta.open(drive_folder).resized(width=60, height=38)


def test_a_clip_has_the_true_times_signals_poses_and_path(small, drive_truth):
    clips = ClipDataset(small, CAMERAS, frames=3, horizons=[0.5, 1], depth=True)
    item, samples = clips[-1], clips.samples(-1)
    times = item["timestamps_us"].numpy()
    assert times.ravel().tolist() == [drive_truth.frames[s.key].timestamp_us for s in samples]
    assert np.diff(times, axis=0) == pytest.approx(100_000, abs=100)
    assert np.ptp(times, axis=1).max() < 6_000
    assert [s.camera_name for s in samples] == CAMERAS * 3 and item["key"] == samples[-2].key
    frames = [TorchDataset(samples, depth=True)[n] for n in range(6)]
    assert torch.equal(item["images"].flatten(0, 1), torch.stack([f["image"] for f in frames]))
    assert torch.equal(item["depth"].flatten(0, 1), torch.stack([f["depth"] for f in frames]))
    for name in "steering_wheel_angle", "vehicle_speed":
        true = drive_truth.bus(times[:, 0])[name]
        assert item["bus"][name].numpy() == pytest.approx(true, abs=0.01)
    to_present = np.linalg.inv(drive_truth.world_from_vehicle(times[-1, 0]))
    past = to_present @ drive_truth.world_from_vehicle(times[:, 0])
    assert item["poses"].numpy() == pytest.approx(past, abs=0.02)
    ahead = to_present @ drive_truth.world_from_vehicle(times[-1, 0] + np.array([500_000, 10**6]))
    path = np.column_stack([ahead[:, :2, 3], np.arcsin(ahead[:, 1, 0])])
    assert item["future"].numpy() == pytest.approx(path, abs=0.05)
    assert path[1, 1] > 0.5  # the car turns left
    points = samples[1].lidar("vehicle").xyz[visible := samples[1].visible()]
    mount = item["vehicle_from_optical"][1].numpy()
    uvw = (points - mount[:3, 3]) @ mount[:3, :3] @ item["intrinsics"][1].numpy().T
    expected = samples[1].camera.project(samples[1].lidar()).uv[visible]
    assert uvw[:, :2] / uvw[:, 2:] == pytest.approx(expected, abs=0.01)


def spans(clips):
    return [tuple(s.frame_number for s in clips.samples(n)) for n in range(len(clips))]


def test_no_clip_spans_a_missing_image_a_missing_time_or_a_gap_in_the_bus(drive_folder, tmp_path):
    folder = shutil.copytree(drive_folder, tmp_path / "x", ignore=shutil.ignore_patterns("*.npz"))
    frames = ta.open(folder).select(camera="front_center")  # 60 to 89, of which 67 has no JSON
    file_of(folder, frames[20].key, "camera", ".png").unlink()
    starts = [*range(60, 64), *range(68, 77), *range(81, 87)]
    assert spans(ClipDataset(ta.open(folder), frames=2)) == [(n, n + 3) for n in starts]

    bus = json.loads((file := next(folder.rglob("*_bus_signals.json"))).read_text())
    start, speed = frames[10].timestamp_us + 16_000, bus["vehicle_speed"]
    speed["values"] = [pair for pair in speed["values"] if not 0 < pair[0] - start < 300_000]
    file.write_text(json.dumps(bus))

    def firsts(**options):
        return [first for first, _ in spans(ClipDataset(ta.open(folder), frames=2, **options))]

    outside = [*range(60, 64), *range(81, 87)]
    assert firsts(poses=False) == firsts(bus=False) == outside
    assert firsts(bus=False, horizons=[0.4]) == outside[4:]
    assert firsts(bus=False, poses=False) == starts


@pytest.mark.parametrize(
    ("workers", "shuffle", "epochs", "cached_frames"), [(2, True, 2, 100), (0, False, 1, 16)]
)
def test_a_loader_decodes_each_frame_once(
    small, tmp_path, monkeypatch, workers, shuffle, epochs, cached_frames
):
    read, log = ta.Sample.image, tmp_path / "decoded"

    def logged(sample):
        with log.open("a") as file:
            file.write(f"{sample.key}\n")
        return read(sample)

    expected = {
        item["key"]: item["images"] for item in ClipDataset(small, CAMERAS, frames=3, cache_gb=0)
    }
    monkeypatch.setattr(ta.Sample, "image", logged)
    clips = ClipDataset(small, CAMERAS, frames=3, cache_gb=cached_frames * 60 * 38 * 3.01e-9)
    context = "fork" if workers else None
    loader = DataLoader(clips, 4, shuffle, num_workers=workers, multiprocessing_context=context)
    for batch in (batch for _ in range(epochs) for batch in loader):
        assert torch.equal(batch["images"], torch.stack([expected[key] for key in batch["key"]]))
    counts = collections.Counter(log.read_text().split())
    assert counts == {s.key: 1 for n in range(len(clips)) for s in clips.samples(n)}


def test_copies_share_the_cache_and_the_original_deletes_it(small, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    clips = ClipDataset(small, normalize=False)
    first, pickled = clips[0]["images"], pickle.dumps(clips)
    assert (first[0, 0].permute(1, 2, 0).numpy() == clips.samples(0)[0].image()).all()
    with monkeypatch.context() as patch:
        patch.setattr(ta.Sample, "image", None)  # a spawned worker's copy need not decode
        assert torch.equal(pickle.loads(pickled)[0]["images"], first)
    next(tmp_path.glob("*/0")).write_bytes((1).to_bytes(8) + b"cut off by a killed worker")
    assert torch.equal(clips[0]["images"], first)
    del clips
    gc.collect()
    assert not list(tmp_path.iterdir())
    assert torch.equal(pickle.loads(pickled)[0]["images"], first)


def test_a_drive_brings_its_own_poses(small):
    drive = small.drive()
    times = np.array([drive.start_us, drive.start_us + 10_000_000])
    matrices = np.stack([np.eye(4)] * 2)
    matrices[1, 0, 3] = 20
    clips = ClipDataset(drive.with_poses(ta.Trajectory(times, matrices)), horizons=[3], stride=5)
    assert clips[0]["future"].tolist() == [pytest.approx([6, 0, 0])]
    assert [first for first, *_ in spans(clips)] == [68, 73, 78]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"frames": 50}, "no clip of 50 frames"),
        ({"horizons": [60]}, "60 s of future"),
        ({"frames": 0}, "frames is a whole number"),
        ({"rate": 0}, "rate is in frames per second"),
        ({"cameras": "front"}, "front_center"),
        ({"bus": "speed"}, "vehicle_speed"),
    ],
)
def test_a_request_that_gives_no_clip_says_why(small, options, message):
    with pytest.raises(ta.Error, match=message):
        ClipDataset(small, **options)


def test_labelled_frames_are_no_drive(labelled):
    with pytest.raises(ta.MissingError, match="need a drive"):
        ClipDataset(labelled)
