"""The Python snippets of each page run, in order. Those of photos.md need a download."""

import re

import pytest
from helpers import ROOT, only_on

PAGES = [
    "README.md",
    *(f"docs/{name}.md" for name in ("attacks", "data", "evaluation", "training")),
]


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [*PAGES, pytest.param("docs/extending.md", marks=only_on("tensorflow"))]
)
def test_snippets_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    snippets = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert snippets
    exec(compile("\n".join(snippets), page, "exec"), {"__name__": "snippets"})


def test_links_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
