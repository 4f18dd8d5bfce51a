"""Commands that compute a result, on a real scheduler and worker on 127.0.0.1."""

import pytest

distributed = pytest.importorskip("distributed")


def test_check_stats_and_table_on_a_cluster(a2d2, incomplete_folder, tmp_path, monkeypatch):
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "protocol": "tcp://"}
    local |= {"scheduler_kwargs": {"dashboard": False}, "worker_dashboard_address": "127.0.0.1:0"}
    lines = ["check", "--json"], ["stats", "--json"], ["table"], ["table", "--where", "points > 0"]
    with distributed.LocalCluster(1, processes=False, local_directory=tmp_path, **local) as cluster:
        for number, line in enumerate(lines):
            finished, outputs = cluster.workers[0].state.executed_count, []
            for options in ["--scheduler", cluster.scheduler_address], []:
                monkeypatch.setenv("A2D2_CACHE", str(tmp_path / f"{number}-{len(options)}"))
                outputs.append(a2d2(*line, incomplete_folder, *options).stdout)
            assert outputs[0] == outputs[1]
            assert cluster.workers[0].state.executed_count > finished
