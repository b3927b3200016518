"""The manual's examples run, its commands parse, its links lead somewhere, and its reference is current."""

import re
import shlex
from pathlib import Path

import pytest

from robustlit.config import Request
from robustlit.config.reference import reference

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_python_examples_run_in_an_empty_folder(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(blocks(page, "python")), page.name, "exec"), {"__name__": "example"})


@each_page
def test_commands_use_keys_and_recipes_that_exist(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    for command, source, overrides in re.findall(r"robustlit (train|evaluate) (\S+)(.*)", "\n".join(lines)):
        settings = [word for word in shlex.split(overrides, comments=True) if "=" in word and ".yaml" not in word]
        recipe = source if command == "train" and not source.endswith(".yaml") else None
        Request.read(recipe, settings).check()


@each_page
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_config_reference_is_current():
    assert (ROOT / "docs" / "config.md").read_text(encoding="utf-8") == reference(), "run `make reference`"
