import pytest

import tasnir_a2d2 as ta
from tests.support import touch_frame


@pytest.fixture
def scenes(tmp_path):
    for scene in ["20181016_125231", "20181108_141609", "20180807_145028", "20181204_191844"]:
        touch_frame(tmp_path, scene, 1)
    touch_frame(tmp_path, "20180807_145028", 1, camera="sideleft")
    touch_frame(tmp_path, "20181008_095521", 54999)
    touch_frame(tmp_path, "20181008_095521", 55000)
    touch_frame(tmp_path, "20180810_150607", 1, "camera")
    return ta.open(tmp_path)


def test_the_built_in_splits(scenes):
    def members(split):
        return [key[4:].replace("/front_center", "") for key in scenes.select(split=split).keys()]  # noqa: SIM118

    assert members("test") == members("authors/test") == ["1016_125231/1"]
    assert members("val") == ["1008_095521/55000", "1108_141609/1"]
    assert len(members("train")) == 4  # not the drive
    assert members("xmuda/test") == ["0807_145028/1"]
    assert len(members("xmuda/train")) == 4  # nor side_left, nor the scene without lidar


def test_a_split_without_frames_lists_the_others(incomplete):
    with pytest.raises(ta.RequestError, match="authors/val, xmuda/train"):
        incomplete.select(split="test")


def test_a_users_own_split(scenes, tmp_path):
    scheme = tmp_path / "mine.toml"
    scheme.write_text('[a]\nkeys = ["20181008_095521/front_center/54999"]\n[b]\nrest = true')
    assert {name: len(part) for name, part in scenes.splits(str(scheme)).items()} == {
        "a": 1,
        "b": 6,
    }
    scheme.write_text('[a]\nscenes = ["20181008_095521"]\n[b]\nfrom_frame.20181008_095521 = 55000')
    with pytest.raises(ta.DataError, match="55000 in a and in b"):
        scenes.select(split=f"{scheme}/a")


@pytest.mark.parametrize(
    "rule", ['scenes = ["20181016125231"]', 'cameras = ["frontcenter"]', 'keys = ["1016/250"]']
)
def test_a_misspelt_split_cannot_leak_frames_into_the_rest(scenes, tmp_path, rule):
    (tmp_path / "mine.toml").write_text(f"[test]\n{rule}\n[train]\nrest = true")
    with pytest.raises(ta.DataError, match=r"mine\.toml"):
        scenes.select(split=f"{tmp_path}/mine.toml/train")
