import pytest
from PIL import Image

import tasnir_a2d2 as ta
from devkit.datasets.a2d2.index import LABELLED_SCENES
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


def test_the_published_splits_for_boxes_and_points(tmp_path):
    for scene in LABELLED_SCENES:
        touch_frame(tmp_path, scene, 1)
        touch_frame(tmp_path, scene, 1, camera="sideleft")
    gcfs, points = (ta.open(tmp_path).splits(scheme) for scheme in ("gcfs", "curvecloudnet"))
    train = "145028 124435 135056 132300 132730 133258 084007 135952 154421"
    val = "142822 101535 112730 095521 125231 091945 103155 123750 170238"
    times = {name: " ".join(s.scene[-6:] for s in part) for name, part in gcfs.items()}
    assert times == {"train": train, "val": val}
    assert [s.scene for s in points["val"]] == ["20180807_145028", "20180810_142822"]
    assert len(points["train"]) == 19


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


@pytest.mark.parametrize(
    ("rule", "nearest"),
    [
        ('scenes = ["20181016_125213"]', "20181016_125231"),
        ('except_scenes = ["20181204_191845"]', "20181204_191844"),
        ("from_frame.20181008_095512 = 5", "20181008_095521"),
        ('keys = ["20181108_141690/front_center/1"]', "20181108_141609"),
        ('keys = ["20181108_141609/front_centre/1"]', "front_center"),
        ('cameras = ["sideleft"]', "side_left"),
    ],
)
def test_a_mistyped_name_is_refused_with_the_nearest(scenes, tmp_path, rule, nearest):
    (tmp_path / "mine.toml").write_text(f"[test]\n{rule}\n[train]\nrest = true")
    with pytest.raises(ta.DataError, match=rf"mine\.toml.*The nearest is '{nearest}'"):
        scenes.select(split=f"{tmp_path}/mine.toml/train")


def test_absent_published_scenes_own_scenes_and_another_case_are_fine(scenes, tmp_path):
    touch_frame(tmp_path, "20240101_120000", 1)
    (scheme := tmp_path / "mine.toml").write_text(
        '[test]\nscenes = ["20181107_133445", "20190401_121727", "20240101_120000"]\n'
        'keys = ["20181016_125231/Front_Center/1"]\n[train]\nrest = true\ncameras = ["SIDE_LEFT"]'
    )
    assert {name: part.keys() for name, part in ta.open(tmp_path).splits(str(scheme)).items()} == {
        "test": ["20181016_125231/front_center/1", "20240101_120000/front_center/1"],
        "train": ["20180807_145028/side_left/1"],
    }


def test_all_is_every_frame_unless_the_scheme_defines_it(scenes, tmp_path):
    (scheme := tmp_path / "mine.toml").write_text('[test]\nscenes = ["20181016_125231"]')
    for split in "all", "xmuda/all", f"{scheme}/all":
        assert scenes.select(split=split).keys() == scenes.keys()
    assert "all" not in scenes.splits()
    scheme.write_text('[all]\nscenes = ["20181016_125231"]')
    assert len(scenes.select(split=f"{scheme}/all")) == 1


def test_all_is_every_frame_of_an_image_folder(tmp_path):
    for split in "train", "test":
        (tmp_path / split).mkdir()
        Image.new("RGB", (8, 6)).save(tmp_path / split / "0.png")
    assert len(ta.open(tmp_path).select(split="all")) == 2
