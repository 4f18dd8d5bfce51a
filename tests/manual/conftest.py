import shutil
from pathlib import Path

import pytest

import tasnir_a2d2 as ta
from devkit.storage.s3 import MIRROR
from tests.support import TINY

pytest.importorskip("timm")


@pytest.fixture(scope="session")
def stand_ins(tmp_path_factory):
    """Small synthetic data sets under the names that the manual uses."""
    folder, options = tmp_path_factory.mktemp("stand-ins"), {"scale": 0.125, "lidar_density": 0.05}
    ta.synthetic.write_labelled(folder / "a2d2", **options)
    ta.synthetic.write_drive(folder / "a2d2", seconds=0.7, **options)
    ta.synthetic.write_offroad(folder / "camvid", frames=(2, 3, 2), size=(96, 48))
    shutil.copytree(folder / "a2d2", folder / "demo/data/labelled")
    for name in "cwfid", "tas-nir":
        shutil.copytree(folder / "camvid", folder / name)
    return folder


@pytest.fixture
def workspace(stand_ins, tmp_path, monkeypatch):
    """A folder with the stand-ins, in which `quick` takes two steps and downloads nothing."""
    from baselines import recipes

    shutil.copytree(stand_ins, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    tiny = ta.baselines.load_recipe("quick", **TINY, steps=2, pretrained=False)
    monkeypatch.setattr(recipes, "_read", lambda name: tiny)
    return tmp_path


@pytest.fixture
def downloads(workspace, s3, monkeypatch):
    """The stand-in for A2D2 as a local bucket in place of Audi's, and as tars."""
    from moto.core import DEFAULT_ACCOUNT_ID
    from moto.s3.models import s3_backends

    # moto keeps its buckets in globals, which the tests of storage fill differently.
    monkeypatch.setattr(s3_backends[DEFAULT_ACCOUNT_ID]["aws"], "buckets", {})
    monkeypatch.setattr(s3_backends, "bucket_accounts", {})
    source = workspace / "a2d2"
    files = [path for path in source.rglob("*") if path.is_file()]
    s3.put(MIRROR, {path.relative_to(source).as_posix(): path.read_bytes() for path in files})
    for root in "camera_lidar_semantic", "camera_lidar_semantic_bus":
        shutil.make_archive(f"downloads/{root}", "tar", source, root)
        Path(f"{root}.tar").symlink_to(f"downloads/{root}.tar")
    Path("unpacked").symlink_to(source)
