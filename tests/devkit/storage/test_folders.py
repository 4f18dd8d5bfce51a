import shutil

import pytest

import tasnir_a2d2 as ta


@pytest.fixture
def copy(data, tmp_path):
    return shutil.copytree(data, tmp_path / "Données d'été [1]")


def test_spaces_accents_and_macos_twins(copy, contents, clean):
    shutil.copytree(copy / "camera_lidar", copy / "__MACOSX")
    for path in list(copy.rglob("*")):
        path.with_name(f"._{path.name}").write_bytes(b"\0\5\x16\7")
    for path in (copy / "__MACOSX").rglob("*.png"):
        path.rename(path.with_name(path.name.replace("2018", "2017")))
    assert contents(ta.open(copy)) == clean


def test_other_letter_case(copy, contents, clean):
    for path in sorted(copy.rglob("*"), reverse=True):
        path.rename(path.with_name(path.name.upper()))
    assert contents(ta.open(copy)) == clean
    assert ta.open(copy / "CAMERA_LIDAR_SEMANTIC").rig == ta.open(copy).rig


def test_linked_folders_and_a_link_back_up(data, tmp_path, contents, clean):
    for path in data.iterdir():
        (tmp_path / path.name).symlink_to(path)
    (tmp_path / "again").symlink_to(tmp_path)
    (tmp_path / "unmounted").symlink_to(tmp_path / "nowhere")
    assert contents(ta.open(tmp_path)) == clean


def test_the_calibration_is_found_above_a_links_target(data, tmp_path):
    (tmp_path / "link").symlink_to(data / "camera_lidar_semantic")
    assert ta.open(tmp_path / "link").rig == ta.open(data).rig


def test_a_read_only_folder_is_read_and_left_as_it_was(copy, contents, clean, files_in):
    before = files_in(copy)
    for path in [copy, *copy.rglob("*")]:
        path.chmod(0o555)
    assert contents(ta.open(copy)) == clean
    assert files_in(copy) == before


@pytest.mark.parametrize(
    ("name", "cause"),
    [("nowhere", "does not exist"), ("LICENSE.txt", "Give the folder that holds it")],
)
def test_a_wrong_path_is_named(data, name, cause):
    with pytest.raises(ta.RequestError, match=f"{name}.*{cause}"):
        ta.open(data / name)
