"""The manual's examples run, its commands parse, its links lead somewhere, and its reference is current."""

import re
import shlex
from pathlib import Path

import pytest

from robustlit.cli import main
from robustlit.config import Request
from robustlit.config.reference import reference

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


EXTENSIONS = (ROOT / "docs" / "extending.md").read_text(encoding="utf-8").split("\n## ")[1:]


def blocks(page, language):
    text = page if isinstance(page, str) else page.read_text(encoding="utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("section", EXTENSIONS, ids=lambda section: section.partition("\n")[0])
def test_each_extension_works_from_the_command_line(section, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (code,), (commands,) = blocks(section, "python"), blocks(section, "sh")
    file, lines = Path(code.split()[1]), commands.replace("\\\n", " ").splitlines()
    file.write_text(code, encoding="utf-8")
    assert [main(shlex.split(line)[1:]) for line in lines] == [0] * len(lines)
    reports = [report.read_text(encoding="utf-8") for report in tmp_path.rglob("report.json")]
    assert len(reports) == len(lines) and all(f"{file}:" in report for report in reports)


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
