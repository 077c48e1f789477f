"""The manual's code runs, its configs are valid, its links lead somewhere, and its reference is current."""

import os
import re
import runpy
import sys
from pathlib import Path

import pytest
from jobs import ROOT
from processes import run_script

from engine.builder.registry import REGISTRIES
from engine.config.loading import load_config
from engine.config.reader import parse_yaml

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
GUIDE = [page for page in PAGES if page.parent.name == "guide" and page.name != "README.md"]


def each_of(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


each_page = each_of(PAGES)


def blocks(page, language):
    """A block after `<!-- not run -->` is a fragment, or needs a finished run."""
    pattern = rf"(?<!<!-- not run -->\n)^```{language}\n(.*?)^```"
    return re.findall(pattern, page.read_text(), flags=re.MULTILINE | re.DOTALL)


@pytest.mark.long_but_first
@each_of([page for page in PAGES if blocks(page, "python")])
def test_the_python_of_a_page_runs_from_top_to_bottom(page, monkeypatch):
    for registry in REGISTRIES:
        list(registry)
        monkeypatch.setattr(registry, "_entries", {})  # Other tests may have registered a name that the page uses.
    names = {"__name__": __name__}
    for block in blocks(page, "python"):
        exec(compile(block, str(page), "exec"), names)
    assert len(names) > 2


@each_page
def test_the_yaml_of_a_page_is_a_valid_config(page, monkeypatch):
    for block in blocks(page, "yaml"):
        for variable in re.findall(r"\$\{env:(\w+)\}", block):
            monkeypatch.setenv(variable, "value")
        content = parse_yaml(block, page.name)
        content.pop("_base_", None)
        assert load_config(mapping=content).cfg.keys() == content.keys()


@each_page
def test_each_link_leads_to_a_file_and_a_heading(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), flags=re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.long
@each_of([page for page in GUIDE if blocks(page, "sh")])
def test_the_commands_of_a_guide_run_from_top_to_bottom(page):
    """The chat page has the reader write two files first."""
    if page.name == "chat.md":
        Path("chats.jsonl").write_text(blocks(page, "json")[0] * 2)
        Path("chat.yaml").write_text(blocks(page, "yaml")[0])
    start = f'set -e\nengine() {{ {sys.executable} -m engine "$@"; }}\n'
    Path("page.sh").write_text(start + "".join(blocks(page, "sh")))
    run_script(["bash", "page.sh"], "page.log", status=0)


@each_of(GUIDE)
def test_a_guide_opens_with_its_purpose_and_code_and_is_in_the_index(page):
    title, purpose, *_ = page.read_text().partition("```")[0].split("\n\n")
    assert title.startswith("# ") and purpose
    assert page.read_text().index("```") < 500
    assert f"]({page.name})" in (page.parent / "README.md").read_text()


def test_the_guide_has_80_kb_at_most():
    assert sum(map(os.path.getsize, (ROOT / "docs/guide").iterdir())) <= 80_000


def test_the_generated_pages_are_current_and_explain_every_key_and_argument():
    for path, text in runpy.run_path(str(ROOT / "tools/reference.py"))["pages"]().items():
        assert path.read_text(encoding="utf-8") == text, f"Run `make docs` for {path.name}."
        assert [line for line in text.splitlines() if line.endswith("|  |")] == []
