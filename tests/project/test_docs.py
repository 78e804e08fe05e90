"""The manual is true: its code runs, its links lead somewhere, and its messages and signatures are the real ones."""

import inspect
import re
from pathlib import Path

import pytest

import meshpar as mp

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FENCE = re.compile(r"^(<!-- not run -->\n)?```python\n(.*?)^```$", re.M | re.S)
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(text):
    """Each is padded to its line, so that a traceback points into the page."""
    return [(not m[1], "\n" * text.count("\n", 0, m.start(2)) + m[2]) for m in FENCE.finditer(text)]


@each_page
def test_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, namespace = page.read_text("utf-8"), {"__name__": "__main__"}
    assert len(blocks(text)) == text.count("```python")
    for is_run, source in blocks(text):
        code = compile(source, str(page), "exec")
        try:
            exec(code if is_run else "", namespace)
        except ImportError:
            # Flax 0.12.12 cannot import NNX under JAX 0.12.2, with or without meshpar.
            pytest.importorskip("flax.nnx", exc_type=ImportError)
            raise


@each_page
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:)([^)#\s]+)", FENCE.sub("", page.read_text("utf-8")))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_links_every_page():
    readme = PAGES[0].read_text("utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def test_quoted_messages_are_in_the_source():
    source = "".join(path.read_text("utf-8") for path in Path(mp.__file__).parent.rglob("*.py"))
    source = re.sub(r'"\n\s*f?"', "", source)
    cells = re.findall(r"^\| (`.*?`) \|", (ROOT / "docs/errors.md").read_text("utf-8"), re.M)
    quoted = [quote for cell in cells for quote in re.findall("`(.*?)`", cell)]
    assert len(quoted) > 20
    assert [quote for quote in quoted if quote not in source] == []


def test_the_api_page_pins_every_public_name_and_signature():
    page = (ROOT / "docs/api.md").read_text("utf-8")
    documented = {name: call for name, call in re.findall(r"^\| `(\w+)(\(.*?\))?` \|", page, re.M) if name != "step"}
    assert sorted(documented) == sorted(mp.__all__)
    for name, call in documented.items():
        if call:
            parameters = inspect.signature(getattr(mp, name)).parameters.values()
            assert str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters])) == call, name
    assert set(re.findall(r"`plan\.(\w+)", page)) == {name for name in vars(mp.Plan) if not name.startswith("_")}
