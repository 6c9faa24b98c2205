"""A page is one file, with no script and nothing to fetch."""

import base64
import functools
import re
from typing import Any

import jinja2
from markupsafe import Markup, escape

from lface_tf.errors import SETTING
from lface_tf.evaluation import words
from lface_tf.metrics.catalogue import FMR, round_percent
from lface_tf.reporting.tables import LogScale, cell, changed, meaning

# Every page ends with these, and its sentences link to them.
TERMS = {
    "threshold": "Two photos are accepted as one person when their score is above it. Raising it "
    "accepts fewer strangers, and refuses more genuine users.",
    "genuine pair": "Two photos of one person.",
    "impostor pair": "Photos of two people. A pair is in a group when both its photos are.",
    "FMR": "False match rate, or strangers accepted: the share of impostor pairs that are "
    "accepted.",
    "FNMR": "False non-match rate, or genuine users refused: the share of genuine pairs that are "
    "refused.",
    "EER": "Equal error rate: the FMR at the threshold where it equals the FNMR.",
    "safe threshold": "The lowest at which the overall FMR and every group's are within target.",
    "neighbourhood": "The 5% of the photos whose broad appearance, to the network, is most like "
    "that of one photo. Its people are look-alikes.",
    "interval": "The range that holds the true rate 95 times in 100, for people and photos like "
    "these. It says nothing of other kinds of people or photos.",
    "calibration": "A correction of the scores, fitted to other people without their attributes.",
}
_MARKED = re.compile(
    rf"“(?P<name>[^”]*)”|(?P<code>`[^`]+`)|\b(?P<term>{'|'.join(sorted(TERMS, key=len)[::-1])})s?\b"
)


def render_page(template: str, **content: Any) -> str:
    """`content` has the `title`, and may have a `provenance` for the foot."""
    return _pages().get_template(template).render({"provenance": None, **content})


def prose(text: str, links: bool = True) -> Markup:
    """A sentence as HTML. A setting is spelt as its flag, and each term is linked once."""
    parts, end = list[str](), 0
    linked = set() if links else set(TERMS)
    for found in _MARKED.finditer(text):
        parts.append(text[end : found.start()])
        end = found.end()
        if found["code"]:
            flag = SETTING.fullmatch(found["code"])
            parts.append(Markup("<code>{}{}</code>").format("--" if flag else "", found[0][1:-1]))
        elif found["term"] is None:
            parts.append(Markup("“<bdi>{}</bdi>”").format(found["name"]))
        elif found["term"] in linked:
            parts.append(found[0])
        else:
            linked.add(found["term"])
            parts.append(Markup('<a href="#{}">{}</a>').format(_anchor(found["term"]), found[0]))
    return Markup().join(map(escape, [*parts, text[end:]]))


def _anchor(term: str) -> str:
    return f"term-{term.lower().replace(' ', '-')}"


@functools.cache
def _pages() -> jinja2.Environment:
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("lface_tf.reporting"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,  # So that a misspelt figure is an error here too.
        extensions=["jinja2.ext.do"],
    )
    pages.filters.update(prose=prose, anchor=_anchor, round_percent=round_percent)
    pages.filters.update(percent=FMR.format, base64=lambda data: base64.b64encode(data).decode())
    pages.globals.update(cell=cell, changed=changed, meaning=meaning, LogScale=LogScale)
    pages.globals.update(words=words, terms=TERMS)
    return pages
