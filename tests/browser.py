"""Headless Chromium for local pages."""

import os
import shutil
from contextlib import contextmanager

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
    as_root = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    return [_program(), *FLAGS, *as_root, f"--user-data-dir={profile}"]


@contextmanager
def driven_chromium():
    """Chromium under Playwright, which can reach 127.0.0.1 and no other host."""
    sync_api = pytest.importorskip("playwright.sync_api")
    flags = [flag.replace("~NOTFOUND", "~NOTFOUND, EXCLUDE 127.0.0.1") for flag in FLAGS]
    with sync_api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=_program(), args=flags)


def _program():
    return shutil.which("chromium") or pytest.skip("needs Chromium")
