import shutil

import numpy as np
import pytest

import tasnir_a2d2 as ta

CLEAN = """classes = ["a", "b", "c"]
image = "{split}/rgb/{id}.png"
nir = "{split}/nir/{id}.png"
label = "{split}/truth/{id}.png"
"""


@pytest.fixture
def filled(folder):
    folder.frames("{split}/rgb/{id}.png", "{split}/nir/{id}.PNG", "{split}/truth/{id}.png")
    return folder


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("dataset.toml", "\ufeff" + CLEAN.replace("\n", "\r\n")),
        ("dataset.toml", CLEAN.replace("/", "\\\\")),
        ("dataset.toml", CLEAN.replace("/", "\\").replace('"', "'")),
        ("dataset.toml", CLEAN.upper()),
        ("dataset.toml", CLEAN.replace('"{split}', '"./{split}').replace(".png", ".*")),
        ("Dataset.TOML", CLEAN),
        ("dataset.toml.txt", CLEAN),
    ],
)
def test_as_users_save_it(filled, name, text):
    filled.write(name, text)
    dataset = filled.open().select(has=["nir", "label"])
    assert dataset.keys() == ["val/1", "val/2"]
    assert np.array_equal(dataset[0].label(), filled.ids)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("label =", "labels =", "Did you mean 'label'"),
        ("classes", "clases", "Did you mean 'classes'"),
        ("rgb/{id}", "rgb/*", "needs {id}"),
        ("rgb/{id}", "rgb/{name}", "has {name}"),
        ("rgb/{id}.png", "rgb/{id}", "must end in"),
        ("{split}/rgb", "C:\\\\data\\\\rgb", "inside the folder"),
        ("truth", "gt", "fits no file"),
        ("{split}/truth", "val/truth", "none has the {split} and {id} of an image"),
        ('image = "{split}/rgb/{id}.png"', "", "needs a pattern for the images"),
        ('"b"', '"a"', "each named once"),
        ("classes", 'taxonomy = "tas500"\nclasses', "keep one"),
        ('classes = ["a", "b", "c"]', 'taxonomy = "tas5000"', "Available"),
        ('classes = ["a", "b", "c"]', "[classes]\na = 0", "Move it above"),
        ("nir =", "[registration]\nnir =", "Move it above"),
        ("nir =", "nir_bits = 40\nnir =", "nir_bits"),
        ("nir =", "nir", "line 3"),
    ],
)
def test_mistakes_are_named(filled, old, new, cause):
    filled.write("dataset.toml", CLEAN.replace(old, new))
    message = filled.error()
    assert "dataset.toml" in message
    assert cause in message


@pytest.mark.parametrize(
    ("old", "new", "line", "hint"),
    [
        ("/", "\\", 2, "backslash"),
        ("{split}/rgb", "C:\\data\\rgb", 2, "backslash"),
        ("/nir/", "\\nir/", 3, "backslash"),  # valid TOML, with a line break in the path
        ("label =", 'Exclude = ["x", "old\\train"]\nlabel =', 4, "backslash"),
        ('"b"', "\u201cb\u201d", 1, "typographic quotes"),
        ("nir =", "nir\u00a0=", 3, "non-breaking spaces"),
        ('truth/{id}.png"\n', "truth/{id}.png", 4, "Unterminated string"),
    ],
)
def test_a_syntax_error_names_the_file_the_line_and_the_cause(filled, old, new, line, hint):
    filled.write("dataset.toml", CLEAN.replace(old, new))
    message = filled.error()
    assert "dataset.toml: " in message
    assert f"at line {line}" in message
    assert hint in message


def test_a_backslash_in_a_class_name_is_kept(filled):
    filled.write("dataset.toml", CLEAN.replace('"b"', "'b\\c'"))
    assert filled.open().taxonomy.names == ("a", "b\\c", "c")


def test_the_stricter_pattern_wins(folder):
    folder.frames("{id}.png", "{id}_b.png", ids=["x/a 1", "x/y/2"])
    folder.frames("{id}_old.png", ids=["3"])
    folder.write("dataset.toml", 'image = "{id}.png"\nnir = "{id}_b.png"\nexclude = "{id}_old.png"')
    assert folder.open().keys() == ["all/x/a 1", "all/x/y/2"]


def test_it_is_found_in_a_folder_below(folder):
    folder.frames("set/{split}/{id}.png", label="set/{split}/{id}_t.png")
    folder.write("set/mine.toml", 'classes = ["x", "y", "z"]')
    text = 'taxonomy = "mine.toml"\nimage = "{split}/{id}.png"\nlabel = "{split}/{id}_t.png"'
    folder.write("set/dataset.toml", text)
    assert folder.open().taxonomy.names == ("x", "y", "z")
    folder.write("other/dataset.toml", text)
    assert "several data sets" in folder.error()


def test_the_argument_replaces_the_classes(filled):
    filled.write("dataset.toml", CLEAN)
    assert filled.open(classes="tas500").taxonomy.name == "tas500"


def test_a_change_to_it_changes_the_stamp(filled):
    stamps = set()
    for extra in ("", "ignore = 2"):
        filled.write("dataset.toml", CLEAN + extra)
        stamps.add(filled.open().source.stamp(0))
    assert len(stamps) == 2


def test_its_taxonomy_is_read_from_the_same_tar(filled, tmp_path):
    filled.write(
        "dataset.toml", CLEAN.replace('classes = ["a", "b", "c"]', 'taxonomy = "./x.toml"')
    )
    assert "x.toml" in filled.error()
    filled.write("x.toml", 'classes = ["x", "y", "z"]')
    dataset = ta.open(shutil.make_archive(tmp_path / "set", "tar", tmp_path, filled.root.name))
    assert (dataset.taxonomy.name, dataset.taxonomy.names) == ("x", ("x", "y", "z"))
    assert np.array_equal(dataset[0].label(), filled.ids)


def test_without_patterns_the_files_are_still_found(folder):
    folder.frames("{split}/{id}_rgb.png", "{split}/{id}_nir.png", "{split}/{id}_gt.png", ["Valid"])
    folder.frames("old/{id}_rgb.png")
    shift = "[registration]\nhomography = [[1, 0, 4], [0, 1, 0], [0, 0, 1]]"
    settings = 'classes = ["a", "b", "c"]\nignore = 2\nexclude = "old/{id}.*"'
    folder.write("dataset.toml", f"{settings}\n{shift}")
    dataset = folder.open()
    assert dataset.keys() == ["val/1", "val/2"]
    assert np.array_equal(dataset[0].label(), np.where(folder.ids == 2, 255, folder.ids))
    assert np.array_equal(dataset[0].nir()[:, 4:], folder.nir[:, :-4])


@pytest.mark.parametrize("pattern", ["old/{id}.*", "{id}.png"])
def test_an_exclusion_wins_unless_it_covers_the_images(folder, pattern):
    folder.frames("{split}/{id}_camera.png", splits=["old", "val"], ids=["1"])
    folder.write("dataset.toml", f'image = "{{split}}/{{id}}_camera.png"\nexclude = "{pattern}"')
    assert folder.open().keys() == (["val/1"] if "old" in pattern else ["old/1", "val/1"])
