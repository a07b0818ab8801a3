"""Lets MkDocs build a site from pages that are written to be read in the repository."""

import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

_ROOT = Path(__file__).parents[1]
_ROOT_PAGES = {"index.md": "README.md", "changelog.md": "CHANGELOG.md"}
_LOCAL_LINK = re.compile(r"\[(?P<text>[^\[\]]*)\]\((?!\w+:)(?P<path>[^)#\s]+)(?P<anchor>#[^)]*)?\)")


def on_files(files: Files, config: MkDocsConfig) -> None:
    """Add the README and the changelog to the site."""
    for name, source in _ROOT_PAGES.items():
        files.append(File.generated(config, name, abs_src_path=str(_ROOT / source)))


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    """Point links at the site's pages. A link to any other file of the repository becomes its text."""
    own = page.file.src_uri
    folder = posixpath.dirname(_ROOT_PAGES.get(own, f"docs/{own}"))
    in_site = {source: f"docs/{name}" for name, source in _ROOT_PAGES.items()}

    def rewrite(link: re.Match[str]) -> str:
        target = posixpath.normpath(posixpath.join(folder, link["path"]))
        target = in_site.get(target, target)
        if not target.startswith("docs/"):
            return link["text"]
        path = posixpath.relpath(target, posixpath.dirname(f"docs/{own}"))
        return f"[{link['text']}]({path}{link['anchor'] or ''})"

    return _LOCAL_LINK.sub(rewrite, markdown)
