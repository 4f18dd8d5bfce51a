import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")


@pytest.fixture
def run(labelled_folder):
    def command(line, stdout, **options):
        arguments = [word.format(labelled_folder) for word in line.split()]
        call = sys.executable, "-m", "tasnir_a2d2", *arguments
        return subprocess.run(call, stdout=stdout, stderr=subprocess.PIPE, text=True, **options)

    return command


@pytest.mark.parametrize("line", ["info {}", "info {} --json", "--help", "info --help"])
def test_a_full_disk_gives_one_line(run, line):
    with Path("/dev/full").open("w") as full:
        result = run(line, full)
    assert result.stderr == "Error: Standard output cannot be written: No space left on device\n"
    assert result.returncode == 1


def test_output_that_is_cut_off_is_an_error_without_buffering_too(run, tmp_path):
    import resource

    def allow_100_bytes():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))

    environment = {**os.environ, "PYTHONUNBUFFERED": "1", "PYTHONDONTWRITEBYTECODE": "1"}
    with (tmp_path / "help.txt").open("w") as file:
        result = run("--help", file, env=environment, preexec_fn=allow_100_bytes)
    assert (result.returncode, "Standard output" in result.stderr) == (1, True)


@pytest.mark.parametrize("line", ["info {}", "info {} --json", "--help"])
def test_a_closed_pipe_ends_the_command_quietly(run, line):
    reading_end, writing_end = os.pipe()
    os.close(reading_end)
    result = run(line, writing_end)
    os.close(writing_end)
    assert (result.returncode, result.stderr) == (1, "")


def test_an_open_pipe_gets_all_of_the_output(run, labelled):
    assert json.loads(run("info {} --json", subprocess.PIPE).stdout)["frames"] == len(labelled)
