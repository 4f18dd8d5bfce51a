import subprocess
import sys

import pytest

import tasnir_a2d2 as ta
from baselines.recipes import load_recipe


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("a2d2-pspnet-r101", ("resnet101", 16, True, 0.01)),
        ("a2d2-pspnet-r50", ("resnet50", 8, True, 1e-4)),
        ("a2d2-pspnet-r50-scratch", ("resnet50", 8, False, 0.01)),
    ],
)
def test_the_a2d2_recipes_are_the_papers(name, expected):
    recipe = load_recipe(name)
    assert (
        recipe.backbone,
        recipe.output_stride,
        recipe.pretrained,
        recipe.learning_rate,
    ) == expected
    assert (recipe.model, recipe.taxonomy, recipe.background) == ("pspnet", "a2d2-18", True)


def test_few_frames_shorten_a_run_unless_its_steps_are_given():
    recipe = load_recipe("quick", steps=1000, max_steps_per_frame=30)
    assert [recipe.for_frames(count).steps for count in (10, 400)] == [300, 1000]
    assert load_recipe(recipe, steps=900).for_frames(10).steps == 900
    assert load_recipe("a2d2-foundation").for_frames(10).steps == 40_000


def test_a_file_from_windows_starts_from_a_base_and_options_override_it(tmp_path):
    file = tmp_path / "mine.toml"
    file.write_bytes(
        b'\xef\xbb\xbfbase = "quick"\r\nsteps = 7\r\nseed = 3\r\nweights = "w.pth"\r\n'
    )
    (tmp_path / "w.pth").touch()
    recipe = load_recipe(file, seed=4, taxonomy=tmp_path / "classes.toml")
    assert (recipe.backbone, recipe.steps, recipe.seed) == ("resnet18", 7, 4)
    assert (recipe.weights, recipe.taxonomy) == (
        str(tmp_path / "w.pth"),
        str(tmp_path / "classes.toml"),
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("stepz = 3", "no recipe field 'stepz'"),
        ("", "sets no field"),
        ("steps = 0", "steps"),
        ("learning_rate = nan", "learning_rate"),
        ('optimizer = "adam"', "adamw"),
        ('base = "slow"', "no base recipe 'slow'"),
        ("steps = ", "cannot be read as a recipe"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, text, message):
    (tmp_path / "bad.toml").write_text(text)
    with pytest.raises(ta.Error, match=message) as error:
        load_recipe(tmp_path / "bad.toml")
    assert "bad.toml" in str(error.value)


def test_without_torch_the_crf_is_there_and_training_names_the_extra(shapes_folder, tmp_path):
    script = (
        "import sys; sys.modules['torch'] = None; import tasnir_a2d2 as ta\n"
        "ta.baselines.dense_crf, ta.baselines.Scores, ta.evaluate\n"
        "try: ta.train(ta.open(sys.argv[1]), sys.argv[2])\n"
        "except ta.Error as error: print(error)"
    )
    printed = subprocess.check_output([sys.executable, "-c", script, shapes_folder, tmp_path])
    assert b"pip install '.[baselines]'" in printed


def test_a_users_own_baselines_package_is_named(tmp_path):
    (tmp_path / "baselines.py").touch()
    command = [sys.executable, "-c", "import tasnir_a2d2 as ta; ta.baselines"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert f"{tmp_path / 'baselines.py'}) shadows" in result.stderr
