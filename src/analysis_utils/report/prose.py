"""Markdown as HTML. The page loads nothing, so each image is embedded, or said to be missing."""

import base64
import mimetypes
import re
from collections.abc import Sequence
from html import escape, unescape
from pathlib import Path
from urllib.parse import unquote

from nbconvert.filters.markdown_mistune import IPythonRenderer, MarkdownWithMath
from nbformat import NotebookNode

from analysis_utils.privacy import redact
from analysis_utils.wording import shorten

_IMAGE = re.compile(r"""(?i)(<img\b[^<>]*?\ssrc\s*=\s*)("[^"]*"|'[^']*'|[^\s<>]+)([^<>]*>)""")

_FORMATTING = (
    "a abbr b big blockquote br caption center cite code col colgroup dd del details div dl dt em "
    "figcaption figure font h[1-6] hr i img input ins kbd li mark ol p pre q s small span strike "
    "strong sub summary sup table tbody td tfoot th thead tr tt u ul"
).replace(" ", "|")
_MARKUP = re.compile(
    rf"""(?isx)
    <(style|svg)\b.*?</\1> | <!--.*?-->
    | </?(?:{_FORMATTING})(?:\s(?:[^<>"]|"[^"]*")*)?/?>
    | (?P<stray><)
    """
)
"""Any other "<" is text: a <title> or a <style> that never ends would swallow the page."""


def of_cell(cell: NotebookNode, folders: Sequence[Path]) -> str:
    """Its images are looked for in these folders."""
    attachments = cell.get("attachments")
    html = _rendered(cell.source, is_trusted=True)
    html = _MARKUP.sub(lambda found: "&lt;" if found["stray"] else found[0], html)
    return f'<div class="prose">{with_images(html, folders, attachments)}</div>'


def of_output(text: str) -> str:
    """An output may quote a user's file, so its tags stay text, and it can name no local image."""
    return f'<div class="prose">{with_images(_rendered(text, is_trusted=False), [])}</div>'


class _Renderer(IPythonRenderer):
    def _embed_image_or_attachment(self, src: str) -> str:
        """nbconvert would fail on a missing attachment, and pass over a missing file."""
        return src


def _rendered(text: str, is_trusted: bool) -> str:
    renderer = _Renderer(
        escape=not is_trusted,
        allow_harmful_protocols=is_trusted,  # which an embedded image counts as
        exclude_anchor_links=True,
    )
    return MarkdownWithMath(renderer=renderer).render(text)


def with_images(
    html: str, folders: Sequence[Path], attachments: dict[str, dict[str, str]] | None = None
) -> str:
    def embedded(image: re.Match[str]) -> str:
        before, quoted, after = image.groups()
        name = unquote(unescape(quoted.strip("\"'")))
        if name.startswith("data:"):
            return image[0]
        kinds = (attachments or {}).get(name.removeprefix("attachment:")) or _read(name, folders)
        for kind, content in kinds.items():
            return f'{before}"data:{escape(kind)};base64,{escape(content)}"{after}'
        return f"<em>[The image {escape(shorten(redact(name)))} is not in this page.]</em>"

    return _IMAGE.sub(embedded, html)


def _read(name: str, folders: Sequence[Path]) -> dict[str, str]:
    """In the form of an attachment: the content by its type. Empty if there is no such image."""
    kind = mimetypes.guess_type(name)[0] or ""
    for folder in folders if kind.startswith("image/") else ():
        try:
            return {kind: base64.b64encode((folder / name).read_bytes()).decode()}
        except OSError:
            continue
    return {}
