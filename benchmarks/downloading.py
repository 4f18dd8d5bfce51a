"""Compares `a2d2 download` with boto3, eight threads each, on moto's S3 server on 127.0.0.1."""

import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.harness import Row, real_data, report, side_by_side
from benchmarks.real_frames import compose
from benchmarks.scripts import s3_client

_SERVE = """
import logging, sys
from moto.server import create_backend_app
from werkzeug.serving import make_server
logging.disable()
make_server("127.0.0.1", 0, create_backend_app("s3"), True, fd=int(sys.argv[1])).serve_forever()
"""


@contextmanager
def local_s3() -> Iterator[None]:
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    with socket.create_server(("127.0.0.1", 0)) as listener:
        endpoint, number = f"http://127.0.0.1:{listener.getsockname()[1]}", listener.fileno()
        os.environ.update(
            AWS_ENDPOINT_URL=endpoint, AWS_EC2_METADATA_DISABLED="true", no_proxy="127.0.0.1"
        )
        os.environ.update(AWS_CONFIG_FILE=os.devnull, AWS_SHARED_CREDENTIALS_FILE=os.devnull)
        server = subprocess.Popen([sys.executable, "-c", _SERVE, str(number)], pass_fds=[number])
    try:
        yield
    finally:
        server.kill()


def row(frames: int, scratch: Path) -> Row:
    s3, bucket = s3_client(), f"frames-{frames}"
    s3.create_bucket(Bucket=bucket)
    root = compose(real_data(), scratch / bucket / "camera_lidar_semantic", frames)
    for file in filter(Path.is_file, root.rglob("[!.]*")):
        key = file.relative_to(root.parent).as_posix()
        s3.put_object(Bucket=bucket, Key=key, Body=file.read_bytes(), ACL="public-read")
    ours, peer = f"download --source s3://{bucket} -o {{out}}", f"download {bucket}"
    return side_by_side(f"`download`, {frames}", ours, peer, rounds=3)


if __name__ == "__main__":
    with local_s3(), tempfile.TemporaryDirectory() as name:
        conditions = "By number of real frames, with both sides' peak memory"
        report(conditions, (row(frames, Path(name)) for frames in (1, 200)))
