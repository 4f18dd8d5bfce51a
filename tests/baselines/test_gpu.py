"""On a GPU, everything gives what it gives on the CPU."""

import os
import shutil
import socket
import subprocess
import sys

import cv2
import numpy as np
import pytest

pytest.importorskip("torch")

import torch
from safetensors.torch import load_file

import tasnir_a2d2 as ta
from baselines.checkpoint import encode_checkpoint
from baselines.training.trainer import Trainer

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

# NCCL takes one process a GPU, and gloo any number.
ONE_OF_TWO_RANKS = """
import sys, torch, tasnir_a2d2 as ta
store = torch.distributed.FileStore("store", 2)
torch.distributed.init_process_group("gloo", store=store, rank=int(sys.argv[1]), world_size=2)
ta.train(ta.open(sys.argv[2]), "together", recipe="recipe.toml", device="cuda:0", workers=0)
"""


def assert_same_weights(one, other):
    weights = (load_file(folder / "model.safetensors") for folder in (one, other))
    torch.testing.assert_close(*weights, atol=2e-3, rtol=0)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_it_learns_and_the_cpu_scores_the_same(shapes, tiny, tmp_path, precision):
    on_gpu = {"device": "cuda", "precision": precision}
    settings = {"steps": 60, "batch_size": 4, "learning_rate": 0.03, "decoder_channels": 16}
    run = ta.train(shapes, tmp_path, **tiny | settings | on_gpu)
    assert run.card.validation_miou > 80
    on_cpu = ta.evaluate(shapes, run, device="cpu", precision="fp32")
    assert ta.evaluate(shapes, run, **on_gpu).miou == pytest.approx(on_cpu.miou, abs=0.5)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize(
    "passes", [{}, {"window": (48, 32)}, {"flip": True, "scales": [0.75, 1]}], ids=str
)
def test_probabilities_are_those_of_the_cpu(run, shapes, dtype, passes):
    sample = ta.Sample.from_arrays(shapes[0].image() * dtype(np.iinfo(dtype).max // 255))
    on_gpu, on_cpu = (ta.baselines.load_run(run, device=d, **passes) for d in ("cuda", "cpu"))
    assert on_gpu.dtype == torch.float16
    np.testing.assert_allclose(
        on_gpu.probabilities(sample), on_cpu.probabilities(sample), atol=0.03
    )
    assert (on_gpu.labels(sample) == on_cpu.labels(sample)).mean() > 0.99


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("backbone", ["vit_small_patch14_dinov2", "test_convnext"])
def test_foundation_learns_and_scores_as_on_the_cpu(shapes, tmp_path, backbone, precision):
    settings = {"backbone": backbone, "pretrained": False, "steps": 100, "window": (48, 32)}
    on_gpu = {"device": "cuda", "precision": precision}
    run = ta.train(shapes, tmp_path, recipe="foundation", **settings, **on_gpu)
    on_cpu = ta.evaluate(shapes, run, device="cpu")
    assert on_cpu.miou > 70
    assert ta.evaluate(shapes, run, **on_gpu).miou == pytest.approx(on_cpu.miou, abs=0.5)


def test_a_run_on_the_gpu_exports(run, shapes, tmp_path):
    on_gpu = ta.baselines.load_run(run, device="cuda")
    exported = ta.baselines.load_run(ta.export_model(on_gpu, tmp_path / "model.onnx"))
    assert (exported.labels(shapes[0]) == on_gpu.labels(shapes[0])).mean() > 0.99


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_killed_run_resumes(shapes, small, tmp_path, monkeypatch, precision):
    settings = {**small, "steps": 8, "save_every": 4, "device": "cuda", "precision": precision}
    ta.train(shapes, tmp_path / "whole", **settings)
    learn = Trainer.train_step
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Trainer, "train_step", lambda t, b: learn(t, b) if t.step < 6 else sys.exit())
        ta.train(shapes, tmp_path / "killed", **settings)
    ta.train(shapes, tmp_path / "killed", **settings)
    assert_same_weights(tmp_path / "killed", tmp_path / "whole")


def test_two_processes_share_their_batch_norms(shapes, shapes_folder, tmp_path):
    (tmp_path / "normed.py").write_text(
        "from torch import nn\n"
        "def make(num_classes, in_channels): return nn.Sequential(\n"
        "    nn.BatchNorm2d(in_channels), nn.Conv2d(in_channels, num_classes, 1))"
    )
    (tmp_path / "recipe.toml").write_text(
        f"model = '{tmp_path}/normed.py:make'\nsteps = 5\nbatch_size = 4\nbackground = true\n"
        "learning_rate = 0.1\nprecision = 'fp32'\nscale_range = [1, 1]"
    )
    ta.train(shapes, tmp_path / "alone", recipe=tmp_path / "recipe.toml", device="cpu")
    env = {**os.environ, "WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
    commands = ([sys.executable, "-c", ONE_OF_TWO_RANKS, rank, shapes_folder] for rank in "01")
    ranks = [subprocess.Popen(command, cwd=tmp_path, env=env) for command in commands]
    assert [process.wait(300) for process in ranks] == [0, 0]
    assert_same_weights(tmp_path / "together", tmp_path / "alone")


def test_an_overflow_is_an_error_not_a_score(run, shapes, tmp_path):
    weights = load_file(run.out / "model.safetensors")
    weights["detail.norm.weight"] *= 1e6
    (tmp_path / "model.safetensors").write_bytes(encode_checkpoint(weights, run.card))
    with pytest.raises(ta.RequestError, match="overflows in fp16"):
        ta.evaluate(shapes, tmp_path, device="cuda")


def test_workers_predict_what_the_cpu_does(run, shapes, tmp_path):
    ta.predict(shapes, tmp_path, checkpoint=run, device="cuda", workers=2)
    on_cpu = ta.baselines.load_run(run, device="cpu", precision="fp32")
    for sample in shapes:
        mask = cv2.imread(tmp_path / f"masks/{sample.key}.png", cv2.IMREAD_UNCHANGED)
        assert (mask == on_cpu.labels(sample)).mean() > 0.99


def test_a_benchmark_runs_its_network_there(run, shapes, tmp_path):
    copy = shutil.copytree(run.out, tmp_path / "run")
    ta.benchmark(shapes, tmp_path / "out", checkpoint=copy, device="cuda")
    on_gpu, on_cpu = (ta.evaluate(shapes, copy, stages="best", device=d) for d in ("cuda", "cpu"))
    assert on_gpu.miou == pytest.approx(on_cpu.miou, abs=0.5)
