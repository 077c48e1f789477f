"""The manual's code runs, its configs are valid, its links lead somewhere, and its references are complete."""

import inspect
import re

import pytest
from jobs import ROOT

import engine.hooks
from engine.builder.registry import REGISTRIES
from engine.config import schema
from engine.config.loading import load_config
from engine.config.reader import parse_yaml

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, language):
    """A block after `<!-- not run -->` is a fragment, or needs a finished run."""
    pattern = rf"(?<!<!-- not run -->\n)^```{language}\n(.*?)^```"
    return re.findall(pattern, page.read_text(), flags=re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_the_python_of_a_page_runs_from_top_to_bottom(page, monkeypatch):
    for registry in REGISTRIES:
        list(registry)
        monkeypatch.setattr(registry, "_entries", dict(registry._entries))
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
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), flags=re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_reference_has_every_key():
    text = (ROOT / "docs/config.md").read_text()
    sections = [*schema.Section.__subclasses__(), *schema.LoaderSettings.__subclasses__()]
    keys = {key for section in sections for key in section.model_fields}
    assert {key for key in keys if f"`{key}`" not in text} == set()


def test_the_reference_has_every_hook_and_argument():
    text = (ROOT / "docs/hooks.md").read_text() + (ROOT / "docs/logging.md").read_text()
    for name in set(engine.hooks.__all__) - {"Hook", "Priority"}:
        assert f"`{name}`" in text
        arguments = inspect.signature(getattr(engine.hooks, name)).parameters
        assert [argument for argument in arguments if not re.search(rf"`{argument}[`=:]", text)] == [], name
