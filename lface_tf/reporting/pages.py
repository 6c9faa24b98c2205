"""A page is one file, with no script and nothing to fetch."""

from typing import Any

import jinja2


def render_page(template: str, **content: Any) -> str:
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("lface_tf.reporting"), autoescape=True, trim_blocks=True
    )
    return pages.get_template(template).render(content)
