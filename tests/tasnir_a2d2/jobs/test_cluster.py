"""A real scheduler and two worker processes, all on 127.0.0.1."""

import os
import signal
import socket
import subprocess
import sys

import pytest

import tasnir_a2d2 as ta
from tasnir_a2d2.jobs import run
from tests.support import ROOT
from tests.tasnir_a2d2.export.outputs import contents
from tests.tasnir_a2d2.jobs.toy import FatalKitti, Keys

distributed = pytest.importorskip("distributed")
dask = pytest.importorskip("dask")
LOCAL = "127.0.0.1"


@pytest.fixture(scope="module")
def scheduler():
    options = {"host": LOCAL, "dashboard_address": f"{LOCAL}:0", "protocol": "tcp://"}
    no_dashboard = {"dashboard": False}
    with distributed.LocalCluster(n_workers=0, scheduler_kwargs=no_dashboard, **options) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def victim(tmp_path_factory):
    return tmp_path_factory.mktemp("victim") / "pid"


@pytest.fixture(scope="module")
def workers(scheduler, victim, tmp_path_factory):
    command = [sys.executable, "-m", "distributed.cli.dask_worker", scheduler.scheduler_address]
    command += ["--host", LOCAL, "--no-dashboard", "--dashboard-address", f"{LOCAL}:0"]
    command += ["--no-nanny", "--nthreads=2", "--local-directory", tmp_path_factory.mktemp("dask")]
    root, environment = ROOT, os.environ | {"VICTIM": str(victim)}
    processes = [subprocess.Popen(command, cwd=root, env=environment) for _ in range(2)]
    try:
        scheduler.wait_for_workers(2, timeout=120)
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.wait()


@pytest.fixture
def address(scheduler, workers):
    return scheduler.scheduler_address


def test_a_worker_is_killed_and_the_output_is_the_same(
    address, workers, victim, labelled, tmp_path
):
    local = run(FatalKitti(), labelled, tmp_path / "local", workers=1)
    remote = run(FatalKitti(), labelled, tmp_path / "remote", scheduler=address)
    (killed,) = [process for process in workers if process.pid == int(victim.read_text())]
    assert killed.wait(10) == -signal.SIGKILL
    assert contents(remote.out) == contents(local.out)


@pytest.mark.parametrize("command", [("convert", "--to=mcap"), ("project", "--as=depth")])
def test_commands_take_a_scheduler(command, address, a2d2, labelled_folder, tmp_path):
    a2d2(*command, labelled_folder, "--limit=2", "-o", tmp_path / "local")
    a2d2(*command, labelled_folder, "--limit=2", "-o", tmp_path / "remote", "--scheduler", address)
    assert contents(tmp_path / "remote") == contents(tmp_path / "local")


def test_a_workers_error_arrives_as_ours(address, labelled, tmp_path):
    run(Keys(), labelled, tmp_path)
    (tmp_path / "3.txt").unlink()
    (tmp_path / "3.txt").mkdir()
    with pytest.raises(ta.Error, match=r"3\.txt: cannot be written"):
        run(Keys(), labelled, tmp_path, scheduler=address)


def test_a_scheduler_that_does_not_answer(labelled, tmp_path):
    with socket.socket() as ours, dask.config.set({"distributed.comm.timeouts.connect": "0.2s"}):
        ours.bind((LOCAL, 0))
        with pytest.raises(ta.Error, match="No Dask scheduler answers"):
            run(Keys(), labelled, tmp_path, scheduler=f"tcp://{LOCAL}:{ours.getsockname()[1]}")
