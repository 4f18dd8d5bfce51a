"""Every Python block and `a2d2` line of the manual runs, in the order of its page.

A block after `<!-- not run: WHY -->` needs what a test cannot have, and is only parsed. A TOML
block that starts with `# NAME.toml` becomes that file, for the code after it.
"""

import re
import shlex
import shutil
import tomllib
from pathlib import Path

import pytest

import tasnir_a2d2 as ta
from tasnir_a2d2.cli import load_command
from tests.support import ROOT

BLOCK = re.compile(r"(<!-- not run: .+? -->\s*)?```(python|sh|toml)\n(.*?)```", re.DOTALL)
PAGES = [
    p for p in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if BLOCK.search(p.read_text())
]


def commands(script):
    lines = (shlex.split(line, comments=True) for line in script.replace("\\\n", "").splitlines())
    return [words[1:] for words in lines if words[:1] == ["a2d2"]]


def parse(words):
    command = load_command(words[0])
    if hasattr(command, "commands"):
        command, words = command.commands[words[1]], words[1:]
    command.make_context(words[0], words[1:])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_on_a_page_runs(page, workspace, a2d2, downloads):
    text, names = page.read_text(), {}
    if page.name == "fusion.md":
        a2d2("train", "cwfid", "-o", "run")
    for not_run, language, code in BLOCK.findall(text):
        if language == "toml":
            assert tomllib.loads(code)
            if named := re.match(r"# (\S+\.toml)\n", code):
                Path(named[1]).write_text(code)
        elif language == "python":
            program = compile(code, page.name, "exec")
            if not not_run:
                exec(program, names)
        else:
            for words in commands(code):
                parse(words) if not_run else a2d2(*words)
        for output in "results", "predicted", "map", *["run"] * (page.name != "fusion.md"):
            shutil.rmtree(output, ignore_errors=True)  # the next block shows another way there


def test_the_reference_has_every_public_name():
    listed = re.findall(r"^::: .*\.(\w+)$", (ROOT / "docs/api.md").read_text(), re.MULTILINE)
    public = {*dir(ta), *dir(ta.baselines), *ta.draw.__all__} - {"baselines", "draw", "synthetic"}
    assert public <= set(listed)


def test_the_overview_names_every_example():
    overview = (ROOT / "docs/index.md").read_text()
    assert [p.name for p in ROOT.glob("examples/*.*") if f"`{p.name}`" not in overview] == []
