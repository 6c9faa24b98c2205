"""report.html: one file, with no script and nothing to fetch."""

from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from markupsafe import Markup

from lface_tf.evaluation.results import get, person_rates
from lface_tf.metrics.audit import Audit
from lface_tf.reporting import plots, wording


def render_page(template: str, **content: Any) -> str:
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("lface_tf.reporting"), autoescape=True, trim_blocks=True
    )
    pages.filters["count"] = lambda value: "n/a" if value is None else f"{value:,}"
    return pages.get_template(template).render(content)


def render_report(result: dict[str, Any], audit: Audit, favoritism: Path | None) -> str:
    families = [family for family in ("groups", "clusters") if result[family]]
    drawn = {}
    if result["eer"] is not None:
        drawn = {family: plots.group_rates(result, family) for family in families}
        drawn["det"] = plots.det_curves(result, audit, families[0] if families else "groups")
    if result["per_person"]:
        drawn["people"] = plots.person_spread(person_rates(audit), result)
    if favoritism and favoritism.is_file() and favoritism.stat().st_size:
        epochs, f_c, d_c = np.loadtxt(
            favoritism, delimiter=",", skiprows=1, usecols=(0, 4, 5), unpack=True,
            quotechar='"', comments=None, encoding="utf-8",
        )  # fmt: skip
        drawn["favoritism"] = plots.favoritism_bands(epochs, {"f_c": f_c, "d_c": d_c})
    return render_page(
        "report.html",
        title=f"Face verification report: {result['name']}",
        r=result,
        plots={name: Markup(svg) for name, svg in drawn.items()},  # Matplotlib escapes its text.
        finding=wording.finding(result),
        cautions=wording.cautions(result),
        number=wording.number,
        bounds=wording.bounds,
        get=get,
        by_fmr=plots.by_fmr,
    )
