import pytest

import tasnir_a2d2 as ta
from tests.tasnir_a2d2.scoring.traffic import imperfect_boxes, write_traffic


@pytest.fixture(scope="session")
def traffic_folder(labelled_folder, tmp_path_factory):
    return write_traffic(labelled_folder, tmp_path_factory.mktemp("traffic"))


@pytest.fixture(scope="session")
def traffic(traffic_folder):
    return ta.open(traffic_folder)


@pytest.fixture(scope="session")
def detected(traffic):
    return imperfect_boxes(traffic)


@pytest.fixture(scope="session")
def exported(labelled, tmp_path_factory):
    """Exports the synthetic frames once for each format and options."""
    folders = {}

    def export(to, frames=labelled, **options):
        if (key := (to, repr(frames.view), repr(options))) not in folders:
            folders[key] = tmp_path_factory.mktemp(to)
            ta.convert(frames, folders[key], to=to, workers=1, **options)
        return folders[key]

    return export
