"""Rules of docs/architecture.md that import-linter cannot express."""

import ast
import re
from collections import Counter

from tests.support import ROOT

PACKAGES = "devkit", "baselines", "tasnir_a2d2"


def nodes(*packages):
    for package in packages:
        for path in sorted((ROOT / package).rglob("*.py")):
            for node in ast.walk(ast.parse(path.read_text("utf-8"))):
                yield path.relative_to(ROOT).as_posix(), node


def test_nothing_above_devkit_reaches_through_a_source():
    uses = [
        f"{path}:{node.lineno}"
        for path, node in nodes("baselines", "tasnir_a2d2")
        if isinstance(node, ast.Attribute)
        and node.attr == "source"
        and not re.search("transform|mount", ast.unparse(node.value))  # a frame's name
    ]
    assert not uses


def test_warnings_leave_by_one_route():
    importers = {
        path
        for path, node in nodes(*PACKAGES)
        if isinstance(node, ast.Attribute) and node.attr in ("warn", "warning")
    }
    assert importers == {"devkit/reporting.py"}


def test_a_class_name_has_one_meaning():
    names = [n.name.lstrip("_") for _, n in nodes(*PACKAGES) if isinstance(n, ast.ClassDef)]
    assert not [name for name, count in Counter(names).items() if count > 1]


def test_the_test_folders_mirror_the_packages():
    folders = {
        path.parent.relative_to(ROOT / "tests") for path in ROOT.glob("tests/*/**/test_*.py")
    }
    assert [folder.name for folder in folders if not (ROOT / folder).is_dir()] == ["manual"]
