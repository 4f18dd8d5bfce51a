import csv
import json
import shutil

import click
import pyarrow.parquet
import pytest
from click.testing import CliRunner

import tasnir_a2d2 as ta
from tasnir_a2d2.cli import load_command, main
from tasnir_a2d2.cli.options import SectionedCommand, dataset_options
from tests.support import IMAGE_KEY, file_of, touch_frame


@pytest.fixture
def selected(a2d2):
    def keys(folder, *options):
        return a2d2("table", folder, "--columns", "key", *options).stdout.splitlines()[1:]

    return keys


def test_parquet_and_csv(a2d2, labelled, labelled_folder, tmp_path):
    a2d2("table", labelled_folder, "-o", tmp_path / "a.parquet")
    assert (
        pyarrow.parquet.read_table(tmp_path / "a.parquet").to_pylist()
        == labelled.table().to_dicts()
    )
    a2d2("table", labelled_folder, "-o", tmp_path / "a.CSV", "--columns", "points, boxes_c*")
    rows = list(csv.DictReader((tmp_path / "a.CSV").read_text().splitlines()))
    assert [row["points"] for row in rows] == [
        str(len(s.lidar())) if "lidar" in s.modalities else "" for s in labelled
    ]
    assert list(rows[0])[:3] == ["key", "points", "boxes_car"]
    assert (
        a2d2("table", labelled_folder, "--list-columns").stdout.split() == labelled.table().columns
    )
    for out in tmp_path / "a.xlsx", labelled_folder / "a.csv":
        a2d2("table", labelled_folder, "-o", out, status=2)
    a2d2("table", labelled_folder, "-o", tmp_path / "a.CSV", "--where", "points < 0", status=1)
    assert len((tmp_path / "a.CSV").read_text().splitlines()) == 7


def test_a_damaged_frame_fails_after_writing(a2d2, incomplete_copy, tmp_path):
    file_of(incomplete_copy, IMAGE_KEY, "camera", ".png").write_bytes(b"")
    assert IMAGE_KEY in a2d2("table", incomplete_copy, "-o", tmp_path / "a.csv", status=1).stderr
    rows = list(csv.DictReader((tmp_path / "a.csv").read_text().splitlines()))
    assert len(rows) == 5 and [row["key"] for row in rows if row["error"]] == [IMAGE_KEY]


@pytest.mark.parametrize("name", ["keys.txt", "keys.csv", "keys.parquet"])
def test_a_colleague_repeats_a_selection(a2d2, selected, labelled, labelled_folder, tmp_path, name):
    where = "share_car > median(share_car)"
    a2d2("table", labelled_folder, "--where", where, "-o", tmp_path / name)
    expected = labelled.select(where=where).keys()
    copy = shutil.copytree(labelled_folder, tmp_path / "copy")
    assert selected(copy, "--keys", tmp_path / name) == expected and len(expected) == 3
    assert ta.open(copy).select(keys=tmp_path / name).keys() == expected


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "\ufeff# rain\r\n\r\n  {} \r\n"),
        ("a.csv", '\ufeffMy frames\r\nnote;Key\r\n"a;b"; {}\r\n;\r\n'),
        ("a.tsv", "key\tnote\n{}\t1,5\n"),
    ],
)
def test_key_files_as_people_save_them(labelled, tmp_path, name, text):
    (tmp_path / name).write_bytes(text.format(IMAGE_KEY).encode())
    assert labelled.select(keys=tmp_path / name).keys() == [IMAGE_KEY]


def test_bad_key_files(a2d2, labelled_folder, tmp_path):
    for text, status, message in ("\n", 1, "no key"), (f"{IMAGE_KEY}9", 2, f"{IMAGE_KEY}9"):
        (tmp_path / "a.txt").write_text(text)
        result = a2d2("info", labelled_folder, "--keys", tmp_path / "a.txt", status=status)
        assert message in result.stderr and "a.txt" in result.stderr


def test_csv_holds_no_formula(tmp_path):
    class Odd(ta.FileSource):
        @classmethod
        def open(cls, store, request): ...

    data = ta.Dataset.of(Odd(tmp_path / "data", {"=1+1/a": {"image": "a.png"}}))
    ta.table(data, tmp_path / "a.csv", columns="key")
    assert (tmp_path / "a.csv").read_text() == "key\n'=1+1/a\n"
    assert len(data.select(keys=tmp_path / "a.csv")) == 1


def test_options(a2d2, selected, labelled, labelled_folder, incomplete_folder):
    assert selected(incomplete_folder, "--has", "image", "--has", "label") == [IMAGE_KEY]
    assert selected(labelled_folder, "--every", 4) == labelled.keys()[::4]
    expected = labelled.relabeled("cityscapes").select(where="share_road > avg(share_road)")
    options = "--taxonomy", "cityscapes", "--where", "share_road > avg(share_road)"
    assert selected(labelled_folder, *options, "--where", "points > 0") == expected.keys() != []
    assert json.loads(a2d2("stats", labelled_folder, *options, "--json").stdout)["frames"] == len(
        expected
    )
    assert "'points'" in a2d2("info", labelled_folder, "--where", "point > 1", status=2).stderr


@pytest.fixture
def many(tmp_path):
    for scene in "20180807_145028", "20181107_133258":
        for number in range(150):
            touch_frame(tmp_path / "many", scene, number)
    (tmp_path / "s.toml").write_text('[train]\nrest = true\n[val]\nscenes = ["20181107_133258"]')
    return tmp_path / "many"


def test_random(selected, many):
    data = ta.open(many)
    keys = selected(many, "--random", 120, "--seed", 3)
    assert keys == data.select(key=keys).keys() and len(keys) == 120
    assert (
        keys == data[::-1].select(random=120, seed=3).keys()[::-1] != data.select(random=120).keys()
    )
    assert 40 < sum(key.startswith("201808") for key in keys) < 80
    assert len(data.select(random=999)) == 300
    for wrong in {"random": 0}, {"every": -1}, {"every": 1.5}, {"keys": keys}:
        with pytest.raises(ta.RequestError):
            data.select(**wrong)


def test_a_command_with_its_own_seed_and_split(many):
    @click.command(cls=SectionedCommand)
    @click.option("--seed", type=int)
    @dataset_options("split")
    def own(dataset, seed, split):
        click.echo(f"{seed} {len(dataset.select(split=split))} {len(dataset)}")

    options = "--random", "7", "--seed", "5", "--split", f"{many.parent}/s.toml/val"
    assert CliRunner().invoke(own, [str(many), *options]).output == "5 7 14\n"


def test_each_command_on_data_has_each_option_once():
    for name in main.list_commands(None):
        command = load_command(name)
        for each in getattr(command, "commands", {name: command}).values():
            options = [text for param in each.params for text in param.opts]
            assert len(options) == len(set(options)), name
            wanted = {"--where", "--has", "--keys", "--every", "--random", "--seed"}
            assert "sources" not in options or wanted <= set(options), name
