import pickle
import shutil

import pytest

import tasnir_a2d2 as ta
from tests.support import file_of

LINKS = {
    "itself": {"here": "here"},
    "dangling": {"here": "unmounted/disk"},
    "loop of two": {"here": "there", "there": "here"},
}


@pytest.fixture
def folder(labelled_folder, tmp_path):
    return shutil.copytree(labelled_folder, tmp_path / "data")


@pytest.mark.parametrize("kind", LINKS)
def test_the_rest_opens_and_the_link_is_named(folder, labelled, kind, caplog):
    for name, target in LINKS[kind].items():
        (folder / "camera_lidar_semantic" / name).symlink_to(target)
    dataset = pickle.loads(pickle.dumps(ta.open(folder)))
    assert dataset.keys() == labelled.keys()
    assert (dataset[0].image() == labelled[0].image()).all()
    [message] = caplog.messages
    assert message.startswith(f"Not read: {len(LINKS[kind])} file")
    assert f"cannot be followed, such as {folder}/camera_lidar_semantic/here." in message
    assert ta.info(dataset)["notes"] == [message]
    with pytest.raises(ta.RequestError, match="here is a link that cannot be followed"):
        ta.open(folder / "camera_lidar_semantic/here")


def test_an_image_folder_names_many_links_in_one_short_warning(labelled, tmp_path, caplog):
    (tmp_path / "picture.png").write_bytes(labelled[0].encoded())
    for name in "abcdefg":
        (tmp_path / name).symlink_to(name)
    assert len(ta.open(tmp_path)) == 1
    [message] = caplog.messages
    assert f"7 files behind a link that cannot be followed, such as {tmp_path}/a." in message


@pytest.mark.parametrize("is_loop", [False, True])
def test_a_frame_that_needs_the_link_fails_and_is_not_dropped(folder, labelled, is_loop):
    key = labelled[0].key
    (image := file_of(folder, key, "camera", ".png")).unlink()
    image.symlink_to(target := image.name if is_loop else "moved.png")
    dataset = ta.open(folder)
    with pytest.raises(ta.DataError, match=f"{image.name}: is a link to {target} that cannot be"):
        dataset[key].image()
    assert (dataset[1].image() == labelled[1].image()).all()


def test_links_that_can_be_followed_give_no_warning(labelled_folder, labelled, tmp_path, caplog):
    for path in labelled_folder.iterdir():
        (tmp_path / path.name).symlink_to(path)
    assert ta.open(tmp_path).keys() == labelled.keys()
    assert not caplog.messages


def test_a_loop_as_the_output_is_an_error(a2d2, labelled_folder, tmp_path):
    (out := tmp_path / "out").symlink_to("out")
    result = a2d2("convert", labelled_folder, "--to", "hdf5", "-o", out, status=1)
    assert f"{out}: cannot be written" in result.stderr
