"""`a2d2 download` beside boto3, both with eight threads, from moto's S3 server on 127.0.0.1."""

import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import boto3
from botocore.config import Config

from benchmarks.harness import Row, real_data, report, side_by_side

_SERVE = """
import logging, sys
from moto.server import create_backend_app
from werkzeug.serving import make_server
logging.disable()
make_server("127.0.0.1", 0, create_backend_app("s3"), True, fd=int(sys.argv[1])).serve_forever()
"""


def client() -> Any:
    """With made-up keys, so that none are looked for."""
    keys = {"aws_access_key_id": "none", "aws_secret_access_key": "none"}
    options = Config(region_name="us-east-1", retries={"max_attempts": 0})
    return boto3.client("s3", endpoint_url=os.environ["AWS_ENDPOINT_URL"], config=options, **keys)


def plain_download(bucket: str, out: str) -> None:
    """It verifies nothing."""

    def fetch(key: str) -> None:
        Path(out, key).parent.mkdir(parents=True, exist_ok=True)
        s3.download_file(bucket, key, f"{out}/{key}")

    s3 = client()
    pages = s3.get_paginator("list_objects_v2").paginate(Bucket=bucket)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(fetch, pages.search("Contents[].Key")))


@contextmanager
def local_s3() -> Iterator[None]:
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    with socket.create_server(("127.0.0.1", 0)) as listener:
        endpoint, number = f"http://127.0.0.1:{listener.getsockname()[1]}", listener.fileno()
        os.environ.update(
            AWS_ENDPOINT_URL=endpoint, AWS_EC2_METADATA_DISABLED="true", no_proxy="127.0.0.1"
        )
        server = subprocess.Popen([sys.executable, "-c", _SERVE, str(number)], pass_fds=[number])
    try:
        yield
    finally:
        server.kill()


def row(frames: int, scratch: Path) -> Row:
    from benchmarks.real_frames import compose  # which the peer's process need not load

    s3, bucket = client(), f"frames-{frames}"
    s3.create_bucket(Bucket=bucket)
    root = compose(real_data(), scratch / bucket / "camera_lidar_semantic", frames)
    for file in filter(Path.is_file, root.rglob("[!.]*")):
        key = file.relative_to(root.parent).as_posix()
        s3.put_object(Bucket=bucket, Key=key, Body=file.read_bytes(), ACL="public-read")
    ours, peer = f"download --source s3://{bucket} -o {{out}}", f"downloading {bucket} {{out}}"
    return side_by_side(f"`download`, {frames}", ours, peer, rounds=3)


if __name__ == "__main__":
    if sys.argv[1:]:
        plain_download(*sys.argv[1:])
    else:
        with local_s3(), tempfile.TemporaryDirectory() as name:
            conditions = "By number of real frames, with both sides' peak memory"
            report(conditions, (row(frames, Path(name)) for frames in (1, 200)))
