"""The pages in a real browser, at a phone's width, a printed page's and a desktop's."""

import html
import json
import re
import shutil
import subprocess

import numpy as np
import pytest
from audits import crowd

import lface_tf as lf

BROWSER = next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), ""
)
pytestmark = pytest.mark.skipif(not BROWSER, reason="there is no Chromium")
# The pages allow no script, so one around them measures them.
MEASURE = """<script>onload = () => document.body.textContent = JSON.stringify(Object.fromEntries(
  [...document.querySelectorAll("iframe")].map(frame => {
    const page = frame.contentDocument, all = selector => [...page.querySelectorAll(selector)];
    if (frame.name.endsWith("print"))
      for (const rule of page.styleSheets[0].cssRules)
        if (rule.media) rule.media.mediaText = rule.media.mediaText == "print" ? "all" : "not all";
    const box = element => element.getBoundingClientRect();
    const shown = () => all(".slider p").filter(p => box(p).height).map(p => p.innerText);
    return [frame.name, {
      wider: page.documentElement.scrollWidth - page.documentElement.clientWidth,
      scrolled: all(".wide").filter(e => e.scrollWidth > e.clientWidth + 1)
        .map(e => e.firstElementChild.getAttribute("class") || e.innerText.slice(0, 40)),
      top: Math.max(...all(".box:has(h2), .cards").map(e => box(e).bottom)),
      step: Math.min(...all(".slider input").map(e => box(e).width)),
      first: shown(),
      steps: all(".slider input").map(e => (e.click(), shown())),
      fetched: frame.contentWindow.performance.getEntriesByType("resource").length,
    }];
  })));</script>"""
WIDTHS = {"phone": 390, "print": 700, "desktop": 1200}


@pytest.fixture(scope="module")
def result():
    vectors, people, groups = crowd()
    calibration = lf.Calibration.fit(*crowd(80)[:2], fmr=0.05, method="offset")
    return lf.audit(
        vectors, people, groups, calibration=calibration, enrolled=np.arange(240) % 8 == 0,
        fmr=0.05, fpir=0.1, max_group_fmr=0.02, bootstrap=20, name="x" * 60,
    )  # fmt: skip


@pytest.fixture(scope="module")
def seen(result, tmp_path_factory):
    folder, plain = tmp_path_factory.mktemp("browser"), lf.audit(*crowd(), fmr=0.05, bootstrap=20)
    comparison = lf.compare({"old": plain, "new": result}, tolerance=0.05, output=folder / "c")
    frames = [
        f'<iframe name="{kind} {size}" width={width} srcdoc="{html.escape(page)}"></iframe>'
        for kind, page in (("report", result._repr_html_()), ("compare", comparison._repr_html_()))
        for size, width in WIDTHS.items()
    ]
    (page := folder / "frames.html").write_text("".join(["<meta charset=utf-8>", MEASURE, *frames]))
    flags = ["--headless", "--no-sandbox", "--disable-gpu", f"--user-data-dir={folder}/profile"]
    flags += ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
    command = [BROWSER, *flags, "--dump-dom", page.as_uri()]
    dumped = subprocess.run(command, capture_output=True, text=True, timeout=200, check=True).stdout
    return json.loads(html.unescape(re.search(r"(?s)<body>(.*)</body>", dumped)[1]))


def test_no_page_is_wider_than_its_screen_or_fetches_anything(seen):
    assert len(seen) == 6
    for name, page in seen.items():
        assert (name, page["wider"], page["fetched"]) == (name, 0, 0)
        assert "thresholds" not in page["scrolled"]
        assert name.endswith("phone") or not page["scrolled"], name


@pytest.mark.parametrize("size", ["phone", "desktop"])
def test_the_decision_is_on_the_first_screen_and_the_slider_works(seen, result, size):
    page, figures = seen[f"report {size}"], result.to_dict()
    assert page["top"] < {"phone": 1000, "desktop": 600}[size]
    assert page["step"] > 15
    at = [[text.partition(",")[0] for text in shown] for shown in (page["first"], *page["steps"])]
    rows = [figures["requirement"], *figures["thresholds"]]
    assert at == [[f"At {row['threshold']:.4f}"] for row in rows]
