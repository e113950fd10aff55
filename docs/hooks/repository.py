"""A MkDocs hook that gives a page to each file outside `docs/` that the manual links to.

So a link such as `../examples/digits.py` works in a checkout and on the built site alike.
"""

import json
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

_ROOT = Path(__file__).parents[2]
_LINK_OUT = re.compile(r"\]\(\.\./([^)#]+)")
_LINK_FROM_THE_ROOT = re.compile(r"\]\((?!http|#)([^)#]+)")
_ANY_LINK = re.compile(r"!?\[([^]]*)\]\([^)]*\)")
_FOLDER = "repository"
_NOT_SEARCHED = "---\nsearch:\n  exclude: true\n---\n"


def on_files(files: Files, config: MkDocsConfig) -> Files:
    waiting = [path for page in files.documentation_pages() for path in _LINK_OUT.findall(page.content_string)]
    while waiting:
        path = waiting.pop()
        if not files.get_file_from_path(_page_of(path)):
            content, linked = _content(path)
            files.append(File.generated(config, _page_of(path), content=content))
            waiting += linked
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    markdown = markdown.replace("\\|", "|")  # GitHub needs that escape for code in a table, and MkDocs would show it.
    if page.file.src_uri.startswith(f"{_FOLDER}/"):
        return markdown
    return _LINK_OUT.sub(lambda found: f"]({_page_of(found[1])}", markdown)


def _page_of(path: str) -> str:
    if path.startswith("docs/"):
        return path.removeprefix("docs/")
    return f"{_FOLDER}/{path.removesuffix('.md').strip('/').replace('/', '-')}.md"


def _content(path: str) -> tuple[str, list[str]]:
    """Gives the page's Markdown, and the paths that it links to in turn."""
    source = _ROOT / path
    if source.is_dir():
        inside = [str(each.relative_to(_ROOT)) for each in sorted(source.glob("*.*"))]
        return f"# {path}\n\n" + "\n".join(f"- [`{each}`](../{_page_of(each)})" for each in inside), inside
    text = source.read_text()
    if source.suffix == ".ipynb":
        return _NOT_SEARCHED + _notebook(path, text), []
    if source.suffix == ".md":
        relinked = _LINK_FROM_THE_ROOT.sub(lambda found: f"](../{_page_of(found[1])}", text)
        return relinked, _LINK_FROM_THE_ROOT.findall(text)
    language = source.suffix.removeprefix(".") or "text"
    return f"{_NOT_SEARCHED}# {path}\n\n````{language}\n{text}\n````\n", []


def _notebook(path: str, text: str) -> str:
    """Shows the cells without their outputs. Their links are for the checkout, so only the words are kept."""
    parts = [f"To run this notebook, open `{path}` in a checkout."]
    for cell in json.loads(text)["cells"]:
        source = "".join(cell["source"])
        is_code = cell["cell_type"] == "code"
        parts.append(f"````python\n{source}\n````" if is_code else _ANY_LINK.sub(r"\1", source))
    return "\n\n".join(parts)
