"""Each kind of page in Chromium: on a phone, on a desktop and on paper. `make test-pages` runs it.

The pictures and the PDFs are left in `runs/pages`, to be looked at.
"""

import io
import os
import shutil

import numpy as np
import pypdf
import pytest
from audits import crowd, lookalike_faces, save_missing
from playwright.sync_api import sync_playwright
from samples import ROOT, save_embeddings, synthetic_faces, write, write_people

import lface_tf as lf

PICTURES = ROOT / "runs/pages"
# The width of A4 less its margins, in CSS pixels.
VIEWS = {"phone": (390, 844), "tablet": (800, 1000), "desktop": (1200, 800), "print": (718, 1047)}
AWKWARD = [
    "עברית",
    "العربية",
    "A very long name of a group that begins in the same way as another: the first",
    "A very long name of a group that begins in the same way as another: the second",
    "Unbroken" * 9,
    "<b>$x$ `fmr` & co",
]
QUICK = {"fmr": 0.05, "bootstrap": 20}
# What is wrong with a page's layout, as a list of faults.
FAULTS = """() => {
  const all = (selector, root = document) => [...root.querySelectorAll(selector)]
    .filter(element => element.checkVisibility());
  const box = element => element.getBoundingClientRect(), width = innerWidth, faults = [];
  const fault = (what, where) => faults.push(`${what}: ${where.textContent.trim().slice(0, 60)}`);
  const inView = element => box(element).top > -1 && box(element).bottom < innerHeight + 1;
  for (const element of all("main *:not(svg *)")) {
    if (box(element).right > width + 1 || box(element).left < -1) fault("cut off", element);
    if (element.matches("td, th") && element.scrollWidth > element.clientWidth + 1)
      fault("spills", element);
  }
  for (const svg of all("svg")) {
    if (!svg.getAttribute("aria-label")) fault("no text alternative", svg);
    for (const text of all("text", svg)) {
      const outside = box(text).left < box(svg).left - 1 || box(text).right > box(svg).right + 1;
      if (outside || box(text).height < 7) fault("unreadable label", text);
    }
  }
  for (const image of all("img"))
    if (!image.naturalWidth || !image.alt) fault("no image", image);
  for (const cell of matchMedia("print").matches ? [] : all("td")) {
    cell.scrollIntoView({block: "center"});
    const head = cell.closest("table").tHead.rows[0].cells[cell.cellIndex];
    if (!inView(cell.parentElement.cells[0])) fault("row's name out of view", cell);
    if (!(box(head).height && inView(head))) fault("column's name out of view", cell);
  }
  scrollTo(0, 0);
  return faults;
}"""


def many_groups(people):
    return {f"Group {chr(65 + n)}": (people + n) % 26 < 12 for n in range(26)}


def found_group(folder):
    """With no attributes, and a sheet of the faces of 66 people who are crowded together."""
    vectors, _, features = lookalike_faces(5)
    paths = synthetic_faces(600, images=2)[0]
    np.savez(folder / "found.npz", paths=paths, embeddings=vectors, features=features)
    result = lf.evaluate(
        embeddings=folder / "found.npz", images=write_people(folder / "photos", people=600),
        show_faces=True, fmr=0.01, bootstrap=0, max_group_fmr=0.05, output=folder / "e",
    )  # fmt: skip
    assert result.sheets
    return result


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pages")
    vectors, people, groups = crowd()
    paths = synthetic_faces(60)[0]
    calibration = lf.Calibration.fit(*crowd(80)[:2], fmr=0.05, method="offset")
    calibration.save(folder / "c.npz")
    kinds = "".join(f"p{n:03d},{'crowded' if n < 30 else 'sparse'}\n" for n in range(60))
    everything = lf.evaluate(
        embeddings=save_missing(folder / "e.npz", paths, vectors, paths[123::10]),
        attributes=write(folder / "a.csv", f"person,kind\n{kinds}"),
        enrolled=write(folder / "g.txt", "\n".join(paths[::8])),
        calibration=folder / "c.npz", fpir=0.1, max_group_fmr=0.08, max_fnmr=0.4,
        max_group_ratio=1.25, show_names=True, output=folder / "e", **QUICK,
    )  # fmt: skip
    awkward = {name: (people + n) % 6 < 3 for n, name in enumerate(AWKWARD)}
    awkward[AWKWARD[0]] = groups["crowded"]
    old, new = (
        lf.audit(vectors, people, awkward, calibration=used, max_group_fmr=0.06, name=name, **QUICK)
        for used, name in ((None, AWKWARD[4]), (calibration, AWKWARD[0]))
    )
    five = [lf.audit(*crowd(5, noise=noise), fmr=0.1, bootstrap=20) for noise in (0.4, 0.5)]
    many = [lf.audit(*crowd(seed=seed)[:2], many_groups(people), **QUICK) for seed in (0, 1)]
    traffic = save_embeddings(folder / "week.npz", *synthetic_faces(300, images=1))
    results = {
        "everything": everything,
        "no attributes": lf.audit(vectors, people, **QUICK),
        "found group": found_group(folder),
        "five people": five[0],
        "26 groups": many[0],
        "awkward names": old,
        "compare": lf.compare({"old": many[0], "new": many[1]}, output=folder / "c"),
        "compare awkward names": lf.compare(old, new, tolerance=0.05, output=folder / "c"),
        "compare five people": lf.compare(*five, output=folder / "c"),
        "monitor": lf.monitor(
            calibration=folder / "c.npz", embeddings=traffic, output=folder / "m"
        ),
    }
    return {name: result._repr_html_() for name, result in results.items()}


@pytest.fixture(scope="module")
def show(pages):
    """Opens a page in a view. A request for anything at all fails the test."""
    names = os.environ.get("LFACE_CHROMIUM", ""), "chromium", "chromium-browser", "google-chrome"
    program = next(filter(None, map(shutil.which, names)), None)
    assert program, "Install Chromium, or name it in LFACE_CHROMIUM."
    PICTURES.mkdir(parents=True, exist_ok=True)
    with sync_playwright() as playwright:
        tab, requests = playwright.chromium.launch(executable_path=program).new_page(), []
        tab.set_default_timeout(300_000)
        tab.route("**", lambda route: (requests.append(route.request.url), route.abort()))

        def open_page(name, view):
            tab.set_viewport_size(dict(zip(("width", "height"), VIEWS[view], strict=True)))
            tab.emulate_media(media="print" if view == "print" else "screen")
            tab.set_content(pages[name])
            assert not requests
            return tab

        yield open_page


KINDS = (
    "everything", "no attributes", "found group", "five people", "26 groups", "awkward names",
    "compare", "compare awkward names", "compare five people", "monitor",
)  # fmt: skip


def as_pdf(tab):
    return tab.pdf(format="A4", margin=dict.fromkeys(("top", "bottom", "left", "right"), "10mm"))


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("name", KINDS)
def test_nothing_is_cut_and_every_figure_has_its_names_in_view(show, name, view):
    tab, file = show(name, view), PICTURES / f"{name} {view}".replace(" ", "-")
    if view == "print":
        file.with_suffix(".pdf").write_bytes(as_pdf(tab))
    else:
        tab.screenshot(path=file.with_suffix(".png"), full_page=True)
    tab.evaluate("document.querySelectorAll('details').forEach(folded => folded.open = true)")
    assert tab.evaluate(FAULTS) == []


def test_the_check_of_the_layout_sees_a_fault(show):
    tab = show("26 groups", "phone")
    tab.add_style_tag(content="table { min-width: 50rem } thead { display: none }")
    assert {"cut off", "column's name out of view"} <= {
        fault.partition(":")[0] for fault in tab.evaluate(FAULTS)
    }


def test_paper_has_what_was_folded_once_and_needs_no_rule_that_firefox_lacks(show):
    tab = show("26 groups", "print")
    sheets = pypdf.PdfReader(io.BytesIO(as_pdf(tab))).pages
    text = " ".join(" ".join(sheet.extract_text().split()) for sheet in sheets)
    assert text.count("Skewed error ratio") == 1 and "details-content" not in tab.content()


def test_the_keyboard_opens_a_fold(show):
    tab = show("26 groups", "desktop")
    before = tab.locator("tr:visible").count()
    tab.keyboard.press("Tab"), tab.keyboard.press("Enter")
    assert tab.locator("tr:visible").count() > before


@pytest.mark.parametrize(("view", "screens"), [("phone", 1.2), ("desktop", 1)])
@pytest.mark.parametrize("name", ["everything", "found group", "compare", "monitor"])
def test_the_answer_and_the_next_step_come_first(show, name, view, screens):
    first = show(name, view).locator(".first").bounding_box()
    assert first["y"] + first["height"] < screens * VIEWS[view][1]


def test_a_right_to_left_name_stays_left_of_its_figure(show):
    lefts = show("awkward names", "desktop").evaluate(
        """name => [...document.querySelectorAll(".box p bdi")].filter(e => e.textContent == name)
             .map(e => {
               const rest = new Range();
               rest.selectNode(e.nextSibling);
               return [e.getBoundingClientRect().right, rest.getClientRects()[0].left];
             })""",
        AWKWARD[0],
    )
    assert lefts and all(np.diff(lefts) > -1)
