import subprocess
from html.parser import HTMLParser

import pytest

import tasnir_a2d2 as ta
from baselines.postprocess.pipeline import ROW_DESCRIPTIONS
from tests.browser import chromium

CLASSES = "<script>document.title=1</script>", '"><img src=x onerror=alert(1)>', "{{7*7}} & Büsche"
PREFIX = "<u>&amp;"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data

    def of_class(self, name):
        return [tag for tag, attributes in self.tags if attributes.get("class") == name]


@pytest.fixture(scope="module")
def found(write_field, train_tiny, tmp_path_factory):
    root = tmp_path_factory.mktemp("report")
    data = ta.open(write_field(root / "<u>data", (2, 1, 8), CLASSES, prefix=PREFIX))
    return ta.benchmark(data, root / "out", checkpoint=train_tiny(data, root / "<u>run"))


@pytest.fixture(params=["file", "chromium"])
def page(request, found, tmp_path):
    file = found.out / "report.html"
    if request.param == "file":
        return Page(file.read_text("utf-8"))
    call = [*chromium(tmp_path), "--dump-dom", file.as_uri()]
    return Page(subprocess.run(call, capture_output=True, check=True, timeout=120).stdout.decode())


def test_the_page_is_whole_and_names_stay_text(page, found):
    for name in (*CLASSES, f"test/{PREFIX}", "<u>data", "<u>run"):
        assert name in page.text
    assert "Does NIR help?" in page.text.partition("scored on")[0]
    for row in found.rows.values():
        assert ROW_DESCRIPTIONS[row.name].sentence in page.text
        assert row.name in page.text
        assert f"{row.miou:.2f}" in page.text
    assert not {"script", "u", "link"} & {tag for tag, _ in page.tags}
    sources = [attributes["src"] for _, attributes in page.tags if "src" in attributes]
    assert [source[:11] for source in sources] == ["data:image/"] * 6 * 8
    assert len(page.of_class("reliability")) == len(page.of_class("histogram")) == 6
