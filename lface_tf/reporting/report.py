"""report.html."""

from lface_tf.evaluation import verdict
from lface_tf.evaluation.result import Metrics
from lface_tf.metrics.result import MIN_PEOPLE
from lface_tf.reporting import decision, plots
from lface_tf.reporting.cautions import cautions
from lface_tf.reporting.det import DetPlots
from lface_tf.reporting.findings import group_findings
from lface_tf.reporting.lookalike_map import lookalike_maps
from lface_tf.reporting.pages import render_page


def render_report(metrics: Metrics) -> str:
    """A section's template gets all of this, and itself as `section`."""
    return render_page(
        "report.html",
        title=f"Face verification report: {metrics.name}",
        provenance=metrics.provenance,
        r=metrics,
        cautions=cautions(metrics, metrics.show_names),
        group_findings=group_findings(metrics),
        det=DetPlots.of(metrics) if metrics.eer.known else None,
        decision=decision,
        plots=plots,
        lookalike_maps=lookalike_maps,
        verdict=verdict,
        few_people=MIN_PEOPLE,
    )
