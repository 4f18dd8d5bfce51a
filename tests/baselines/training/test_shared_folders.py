"""Two runs that are given one folder."""

import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("torch")

import tasnir_a2d2 as ta
from baselines.training.trainer import Trainer
from devkit.writing import exclusive
from tests.baselines.support import TORCHRUN_ON_LOOPBACK

# It stops before its third step, with a forked loader worker alive.
STALLING_RUN = """
import sys, tasnir_a2d2 as ta
from baselines.training.trainer import Trainer

def train_step(trainer, batch, train_step=Trainer.train_step):
    if trainer.step == 2:
        print(flush=True)
        sys.stdin.read()
    return train_step(trainer, batch)

Trainer.train_step = train_step
ta.train(ta.open(sys.argv[1]), sys.argv[2], workers=1, **{settings})
"""


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.safetensors")}


@pytest.fixture
def before_first_step(monkeypatch):
    def schedule(action):
        def interrupted(trainer, batch, train_step=Trainer.train_step):
            monkeypatch.setattr(Trainer, "train_step", train_step)
            action()
            return train_step(trainer, batch)

        monkeypatch.setattr(Trainer, "train_step", interrupted)

    return schedule


@pytest.mark.skipif(os.name != "posix", reason="needs process groups")
def test_a_running_run_keeps_others_out_until_it_is_killed(shapes, shapes_folder, small, tmp_path):
    settings = small | {"steps": 4, "save_every": 2}
    call = sys.executable, "-c", STALLING_RUN.format(settings=settings), shapes_folder, tmp_path
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(call, **pipes, start_new_session=True) as first:
        try:
            assert first.stdout.readline()
            saved = contents(tmp_path)
            for other in {}, {"seed": 1}:
                with pytest.raises(ta.RequestError, match="still running"):
                    ta.train(shapes, tmp_path, **settings | other)
            assert contents(tmp_path) == saved
        finally:
            os.killpg(first.pid, signal.SIGKILL)
        first.stdout.read()  # ends once the worker is gone too
    assert ta.train(shapes, tmp_path, **settings).card.step == 4
    assert {path.name for path in tmp_path.iterdir()} == {"logs", "model.safetensors", "run.json"}


def test_a_run_is_protected_before_its_first_save(shapes, small, tmp_path, before_first_step):
    def start_another():
        with pytest.raises(ta.RequestError, match="still running"):
            ta.train(shapes, tmp_path, seed=1, **small)

    before_first_step(start_another)
    ta.train(shapes, tmp_path, **small)
    assert ta.baselines.load_run(tmp_path, trust_model=True).card.recipe.seed == 0


def test_a_run_whose_folder_was_deleted_spares_the_next(shapes, small, tmp_path, before_first_step):
    def start_anew():
        shutil.rmtree(tmp_path)
        ta.train(shapes, tmp_path, seed=1, **small)

    before_first_step(start_anew)
    with pytest.raises(ta.RequestError, match="seed"):
        ta.train(shapes, tmp_path, **small)
    assert ta.baselines.load_run(tmp_path, trust_model=True).card.recipe.seed == 1


def test_a_finished_run_is_not_written_to(shapes, small, tmp_path):
    first = ta.train(shapes, tmp_path, **small)
    os.utime(tmp_path, (0, 0))
    assert ta.train(shapes, tmp_path, **small) == first
    assert tmp_path.stat().st_mtime == 0


def test_a_second_torchrun_is_refused(shapes_folder, plug_in, tmp_path):
    command = [Path(sys.executable).with_name("a2d2"), "train", shapes_folder, "-o", tmp_path]
    command += ["--model", f"{plug_in}:small", "--steps", "1", "--device", "cpu"]
    with exclusive(tmp_path):
        result = subprocess.run(
            [sys.executable, "-c", TORCHRUN_ON_LOOPBACK, *command],
            env={**os.environ, "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)},
            timeout=300,
            capture_output=True,
            text=True,
        )
    assert result.returncode != 0
    assert "still running" in result.stderr
    assert not list(tmp_path.iterdir())
