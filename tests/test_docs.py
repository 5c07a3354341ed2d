"""Runs the code of the README and the docs, one page at a time."""

import re
from pathlib import Path

import jax
import onnx
import pytest

from tests.support import graph, normal

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def code_of(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.fixture
def options_restored():
    options = dict(jax.config.values)
    yield
    for name, value in options.items():
        if jax.config.values[name] != value:
            jax.config.update(name, value)


@pytest.mark.parametrize("page", list(filter(code_of, PAGES)), ids=lambda page: page.name)
def test_the_code_runs(page, tmp_path, monkeypatch, options_restored):
    dense = "m = MatMul(x, w) y = Add(m, b)"
    onnx.save(
        graph(dense, "float[batch,2] y", x="float[batch,4]", w=normal(4, 2), b=normal(2)),
        tmp_path / "model.onnx",
    )
    conv = "y = Conv<pads=[1,1]>(x, w)"
    onnx.save(graph(conv, "float[1,2,T] y", x="float[1,2,T]", w=normal(2, 2, 3)), tmp_path / "stream.onnx")
    monkeypatch.chdir(tmp_path)

    namespace = {"__name__": "__main__"}
    for block in code_of(page):
        exec(compile(block, str(page), "exec"), namespace)


def prose_of(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    def resolves(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors_of(target))

    links = re.findall(r"\]\((?!http)([^)\s]+)", re.sub(r"`.*?`", "", prose_of(page), flags=re.DOTALL))

    assert [link for link in links if not resolves(link)] == []


def test_ci_runs_the_readme_test_command():
    command = (ROOT / ".ci" / "run").read_text().splitlines()[-1]

    assert "pytest" in command
    assert command in (ROOT / "README.md").read_text().splitlines()
