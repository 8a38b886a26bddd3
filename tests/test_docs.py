import doctest
import inspect
import re
import subprocess
import sys
from importlib import import_module

import pytest

import unifiedig as uig
from tests.manual import PAGES, ROOT, read_code_blocks


def run_script(script, working_directory):
    # The filter matches our message, since model libraries raise harmless warnings of the same category.
    strict = ["-W", "error:Attributions missed:RuntimeWarning"]
    process = subprocess.run(
        [sys.executable, *strict, script], cwd=working_directory, capture_output=True, text=True, check=False
    )
    assert process.returncode == 0, process.stderr[-3000:]


@pytest.mark.parametrize("page", [page for page in PAGES if read_code_blocks(page)], ids=lambda page: page.name)
def test_code_on_each_page_runs(page, tmp_path):
    (tmp_path / "page.py").write_text("\n".join(read_code_blocks(page)))
    run_script("page.py", tmp_path)


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=lambda example: example.name)
def test_each_example_runs(example, tmp_path):
    run_script(example, tmp_path)


def iter_doctests(module):
    doctests = [test for test in doctest.DocTestFinder().find(import_module(f"unifiedig.{module}")) if test.examples]
    assert doctests
    for test in doctests:
        yield pytest.param(test, id=test.name)


DOCUMENTED = ["_explainer", "_explanation.interactions", "_explanation.result", "_wrappers", "extend"]


@pytest.mark.parametrize("docstring", [docstring for module in DOCUMENTED for docstring in iter_doctests(module)])
def test_doctest_passes(docstring):
    assert not doctest.DocTestRunner().run(docstring).failed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", re.sub(r"(?s)```.*?```", "", page.read_text())):
        target = page.parent / (path or page.name)
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


def test_reference_lists_every_option():
    reference = (ROOT / "docs/api.md").read_text()
    options = list(inspect.signature(uig.Explainer).parameters)[2:]
    assert [name for name in options if f"`{name}`" not in reference] == []
