"""Every example in the manual runs."""

import re

import pytest

from scripts import list_operators
from tests.support.processes import ROOT, finish, start

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)

WITH_EXAMPLES = [page for page in PAGES if BLOCK.search(page.read_text())]


@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    script = tmp_path / "examples.py"
    script.write_text("\n".join([*BLOCK.findall(page.read_text()), "print('finished')"]))
    assert finish(start("-W", "error::RuntimeWarning", script)).endswith("finished")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:|#)([^)#]+)", re.sub(r"`[^`]*`", "", page.read_text()))
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_table_of_operators_is_current():
    assert list_operators.PAGE.read_text() == list_operators.page()
