import signal
import subprocess
import sys
import threading

import pytest

import tasnir_a2d2 as ta
from devkit.storage.s3 import Bucket, Client
from tasnir_a2d2.commands import download

# A shell starts background jobs with Ctrl-C ignored. Requests never time out here,
# so only the signal can end a stalled one.
COMMAND = (
    "import signal; signal.signal(signal.SIGINT, signal.default_int_handler);"
    "from devkit.storage import s3; assert s3._TIMEOUT; s3._TIMEOUT = None;"
    "from tasnir_a2d2.cli import main; main()"
)


@pytest.fixture
def stop_when_stalled(mirror, s3, tmp_path):
    """Runs a download, and signals it once while the server withholds an answer."""

    def run(is_stalled, how):
        stalled, released = threading.Event(), threading.Event()

        def fault(path, start):
            if is_stalled(path):
                stalled.set()
                released.wait()

        s3.fault = fault
        arguments = sys.executable, "-c", COMMAND, "download", "-o", tmp_path, "--limit", "2"
        with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as process:
            try:
                assert stalled.wait(120)
                process.send_signal(how)
                return process.communicate(timeout=120)[1]
            finally:
                process.kill()
                released.set()

    return run


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize("how", ["SIGINT", "SIGKILL"])
def test_a_stopped_download_resumes(stop_when_stalled, how, tmp_path, files_in, published):
    messages = stop_when_stalled(lambda path: path.endswith(".npz"), getattr(signal, how))
    assert "Traceback" not in messages
    named = {k: content for k, content in files_in(tmp_path).items() if not k.endswith(".part")}
    assert named.items() <= published.items()
    assert not any(key.endswith(".npz") for key in named)
    done = ta.download(tmp_path, limit=2)
    assert files_in(tmp_path) == {entry.name: published[entry.name] for entry in done.files}


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_ctrl_c_ends_a_stalled_listing(stop_when_stalled, s3):
    assert stop_when_stalled(lambda path: bool(s3.listed), signal.SIGINT).strip() == "Aborted!"


def test_two_downloads_of_one_file_leave_it_whole(mirror, tmp_path, monkeypatch, files_in):
    bucket = Bucket.at(mirror)
    entry = bucket.client.head("LICENSE.txt")

    def overtaken(*arguments):
        monkeypatch.setattr(Client, "get", get)
        download._fetch_file(bucket, entry, tmp_path, False, print)
        return get(*arguments)

    get = Client.get
    monkeypatch.setattr(Client, "get", overtaken)
    download._fetch_file(bucket, entry, tmp_path, False, print)
    assert files_in(tmp_path) == {"LICENSE.txt": b"A licence."}
