import sqlite3

import numpy as np
import polars as pl
import pytest

import tasnir_a2d2 as ta


@pytest.mark.parametrize(
    "where",
    [
        "nearest_pedestrian_m < 25 and abs(steering_wheel_angle) >= 0",
        "Share_Car > 0.02 OR camera in ('side_left', 'from')",
        "not (nearest_truck_m < 1000) or key like '%/250'",
        "nearest_pedestrian_m is null or boxes_car between 2 and 3",
        "case when split = 'train' then points > 0 else 0 > 1 end",
        "1 = 1",
    ],
)
def test_sqlite_selects_the_same(labelled, where):
    table, database = labelled.table(), sqlite3.connect(":memory:")
    database.execute(f"create table frames ({', '.join(table.columns)})")
    database.executemany(f"insert into frames values ({','.join('?' * table.width)})", table.rows())
    expected = [key for (key,) in database.execute(f"select key from frames where {where}")]
    database.close()
    assert labelled.select(where=where).keys() == expected != []


def test_aggregates_and_fractions(labelled):
    labelled = labelled.select(has="lidar")
    points = np.array([len(sample.lidar()) for sample in labelled])
    expected = labelled[points / points.max() > 0.9]
    assert labelled.select(where="points / max(points) > 0.9").keys() == expected.keys()
    assert len(labelled.select(where="(points - 1) / points > 0.5")) == len(labelled)


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("nearest_pedestrain_m < 15", "nearest is 'nearest_pedestrian_m'"),
        ("vehicle_sped > 1", "nearest is 'vehicle_speed'"),
        ("speed > 1", "nearest is 'vehicle_speed'"),
        ("nearest_car_m != null", "IS NOT NULL"),
        ("nearest_car_m is None", "IS NULL"),
        ("scene = 20181107_133258", "single quotes"),
        ('camera = "front_center"', "single quotes"),
        ("camera = \u2018front_center\u2019", "'quotes'"),
        ("0.1 < brightness < 0.3", "AND or OR"),
        ("points > 1 & boxes_car > 1", "AND or OR"),
        ("nearest_car_m < 15 m", "invalid"),
        ("points > 1) or (points < 1", "parenthesis"),
        ("brightness", "not true or false"),
        ("brightness > 0 and camera > 3", "cannot compare"),
        (" ", "SQL condition"),
        pytest.param("points > 1" + " or points > 1" * 2000, "operators", id="deep"),
    ],
)
def test_mistakes_fail_before_frames_are_read(labelled, reads, where, message):
    with pytest.raises(ta.RequestError, match=message):
        labelled.select(where=where)
    assert not {"camera.png", "lidar.npz", "label3D.json"} & reads.keys()


@pytest.mark.parametrize(
    "where",
    [
        "key in (SELECT key FROM read_csv('{}'))",
        "key in (from read_csv('{}'))",
        "key = E'\\'' or key in (select key from read_csv('{}')) or key = ''''",
        "true /* ' */ and exists (select 1 from read_csv('{}')) -- '",
        "1 in (\u017felect 1from read_csv('{}'))",
        "true; select * from '{}'",
    ],
)
def test_a_query_never_reaches_polars(labelled, tmp_path, monkeypatch, where):
    monkeypatch.setattr(pl, "sql_expr", pytest.fail)
    with pytest.raises(ta.RequestError, match="invalid"):
        labelled.select(where=where.format(tmp_path / "keys.csv"))


def test_a_name_that_no_frame_has_causes_a_warning(labelled, caplog):
    labelled[:1].select(where="camera != 'front_left' or split in ('val') or scene like '2%'")
    assert not caplog.text
    labelled.select(where="Camera != 'front-center' and split not in ('val', 'testing')")
    assert "no camera 'front-center'" in caplog.text and "no split 'testing'" in caplog.text
