"""report.html."""

from pathlib import Path

import numpy as np
from markupsafe import Markup

from lface_tf.evaluation.assess import Assessment
from lface_tf.evaluation.figures import MIN_PEOPLE, Figures, can_judge, get, person_rates
from lface_tf.metrics import catalogue
from lface_tf.reporting import cautions, decision, formatting, plots, summary, wording
from lface_tf.reporting.pages import render_page


def render_report(assessment: Assessment) -> str:
    figures, audit, run = assessment.record.figures, assessment.audit, assessment.subject.run
    families = [family for family in ("groups", "clusters") if figures[family]]
    drawn = {}
    if figures["eer"] is not None:
        drawn = {family: plots.group_rates(figures, family) for family in families}
        drawn["det"] = plots.det_curves(figures, audit.det, families[0] if families else "groups")
    if figures["per_person"]:
        drawn["people"] = plots.person_spread(person_rates(audit), figures)
    if run and run.favoritism.is_file() and run.favoritism.stat().st_size:
        drawn["favoritism"] = _favoritism(run.favoritism)
    return render_page(
        "report.html",
        title=f"Face verification report: {figures['name']}",
        r=figures,
        plots={name: Markup(svg) for name, svg in drawn.items()},  # Matplotlib escapes its text.
        catalogue=catalogue,
        cautions=cautions,
        decision=decision,
        summary=summary,
        wording=wording,
        show=formatting,
        get=get,
        can_judge=can_judge,
        few_people=MIN_PEOPLE,
        explained=_explained(figures),
    )


def _explained(figures: Figures) -> list[catalogue.Figure]:
    """Those that the page shows and that do not explain themselves."""
    plain = ("_mean", "_worst", "safe.fmr", "fairness.std", ".fdr", ".ir", ".garbe")
    return [
        figure
        for figure in catalogue.FIGURES
        if get(figures, figure.key) is not None
        and not figure.path.endswith(plain)
        and figure.key[0] != "tar_at_fmr"
        and (figures["groups"] or figure.key[0] != "safe")
    ]


def _favoritism(path: Path) -> str:
    epochs, f_c, d_c = np.loadtxt(
        path, delimiter=",", skiprows=1, usecols=(0, 4, 5), unpack=True,
        quotechar='"', comments=None, encoding="utf-8",
    )  # fmt: skip
    return plots.favoritism_bands(epochs, {"f_c": f_c, "d_c": d_c})
