import json
import logging
import os
import shutil
import socket
import subprocess
from pathlib import Path
from urllib.request import getproxies_environment

import numpy as np
import pytest
from click.testing import CliRunner

import tasnir_a2d2 as ta
from tasnir_a2d2.cli import main
from tests.support import IMAGE_KEY, LIDAR_KEY, ROOT, file_of, path_of

pytest_plugins = ["tests.s3_server"]


@pytest.fixture(scope="session", autouse=True)
def private_cache_and_no_telemetry(tmp_path_factory):
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    os.environ["A2D2_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def warnings_on_standard_error():
    """As for users. Pytest's own log handlers would otherwise switch Python's default off."""
    logging.getLogger("tasnir_a2d2").addHandler(logging.lastResort)


@pytest.fixture(scope="session", autouse=True)
def no_outside_buckets_or_credentials(tmp_path_factory):
    """No test sees the user's AWS credentials, or asks a metadata service for any.

    Without the `s3` fixture, an s3:// URL leads to a local port that refuses connections.
    """
    empty = tmp_path_factory.mktemp("aws")
    with socket.socket() as closed, pytest.MonkeyPatch.context() as patch:
        closed.bind(("127.0.0.1", 0))
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for name in "AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG":
            patch.setenv(name, str(empty / name))
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{closed.getsockname()[1]}")
        direct = getproxies_environment().get("no", "")
        patch.setenv("no_proxy", direct if direct == "*" else f"127.0.0.1,{direct}")
        yield


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("A2D2_TEST_DATA"):
        pytest.skip("needs real files: set A2D2_TEST_DATA")
    return Path(os.environ["A2D2_TEST_DATA"]).absolute()


@pytest.fixture(scope="session")
def real(real_data):
    return ta.open(real_data / "a2d2")


@pytest.fixture(scope="session")
def npz(real_data):
    """The arrays of the real lidar file, as NumPy reads them."""
    return dict(np.load(file_of(real_data / "a2d2", LIDAR_KEY, "lidar", ".npz")))


@pytest.fixture
def real_copy(real_data, tmp_path):
    """The real A2D2 files, writable, for tests to damage."""
    folder = shutil.copytree(real_data / "a2d2", tmp_path / "a2d2", copy_function=shutil.copyfile)
    for path in [folder, *folder.rglob("*")]:
        path.chmod(0o755)
    return folder


@pytest.fixture(scope="session")
def labelled_folder(tmp_path_factory):
    """Synthetic labelled frames at a quarter of the size. Copy it before changing it."""
    folder = tmp_path_factory.mktemp("labelled")
    ta.synthetic.write_labelled(folder, scale=0.25)
    return folder


@pytest.fixture(scope="session")
def labelled(labelled_folder):
    return ta.open(labelled_folder)


@pytest.fixture(scope="session")
def labelled_truth(labelled_folder):
    return ta.synthetic.load_truth(labelled_folder)


@pytest.fixture(scope="session")
def incomplete_folder(labelled_folder, tmp_path_factory):
    """Synthetic files with the names of the real ones, at a quarter of the size.

    IMAGE_KEY has an image and a label, LIDAR_KEY has lidar and boxes, and three frames have only a
    label. No frame has a camera JSON.
    """
    folder, root = tmp_path_factory.mktemp("incomplete"), "camera_lidar_semantic"
    for path in [
        Path(root, path_of(IMAGE_KEY, "camera", ".png")),
        Path(root, path_of(IMAGE_KEY, "label", ".png")),
        Path(f"{root}_bboxes", path_of(LIDAR_KEY, "lidar", ".npz")),
        Path(f"{root}_bboxes", path_of(LIDAR_KEY, "label3D", ".json")),
        Path(root, path_of("20180807_145028/front_center/6882", "label", ".png")),
        Path(root, path_of("20181107_132300/front_center/2994", "label", ".png")),
        Path(root, path_of("20181108_141609/front_center/11097", "label", ".png")),
    ]:
        kind = path.parts[2]
        (folder / path).parent.mkdir(parents=True)
        shutil.copy(file_of(labelled_folder, IMAGE_KEY, kind, path.suffix), folder / path)
    for name in "cams_lidars.json", f"{root}/class_list.json":
        shutil.copy(labelled_folder / name, folder / name)
    return folder


@pytest.fixture(scope="session")
def incomplete(incomplete_folder):
    return ta.open(incomplete_folder)


@pytest.fixture
def incomplete_copy(incomplete_folder, tmp_path):
    """The incomplete synthetic frames, for tests to damage."""
    return shutil.copytree(incomplete_folder, tmp_path / "a2d2")


@pytest.fixture(scope="session")
def drive_folder(tmp_path_factory):
    """A short synthetic drive. Copy it before changing it."""
    folder = tmp_path_factory.mktemp("drive")
    ta.synthetic.write_drive(folder, seconds=1.0, scale=0.125, lidar_density=0.1)
    return folder


@pytest.fixture(scope="session")
def drive_truth(drive_folder):
    return ta.synthetic.load_truth(drive_folder)


@pytest.fixture(scope="session")
def a2d2():
    """Runs the command in this process, and checks its exit status."""

    def run(*arguments, status=0):
        result = CliRunner().invoke(main, [*map(str, arguments)], catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return run


@pytest.fixture(scope="session")
def old_numpy_reader():
    """Runs a script below `tests/tasnir_a2d2` where NumPy 1 is installed, and gives its JSON."""
    folder = os.environ.get("A2D2_READERS") or ROOT / ".venv-readers"
    if not (python := Path(folder) / "bin" / "python").exists():
        pytest.skip("needs the readers that want NumPy 1: run .ci/readers")

    def run(script, *arguments):
        command = [python, "-I", ROOT / "tests" / "tasnir_a2d2" / script, *arguments]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout.splitlines()[-1])

    return run


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _strict((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _strict((yield))


def _strict(report):
    """Where everything is meant to be installed, a skip would hide a broken set-up."""
    if report.skipped and os.environ.get("A2D2_TEST_STRICT") and "GPU" not in str(report.longrepr):
        report.outcome, report.longrepr = "failed", f"must not skip: {report.longrepr}"
    return report
