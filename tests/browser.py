"""Headless Chromium for local pages."""

import os
import shutil

import pytest

FLAGS = [
    "--headless",
    "--disable-gpu",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]


def chromium(profile):
    """The command for a browser that can look up no host. Skips the test if there is none."""
    if not (program := shutil.which("chromium")):
        pytest.skip("needs Chromium")
    as_root = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    return [program, *FLAGS, *as_root, f"--user-data-dir={profile}"]
