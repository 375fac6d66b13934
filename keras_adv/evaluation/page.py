"""Reports as one HTML page, pictures included."""

import base64
import io
from importlib import resources
from typing import Any

import jinja2
import numpy as np
from matplotlib.figure import Figure

from keras_adv import plots
from keras_adv.plots.images import as_pictures


def render(reports: list[Any], versions: dict[str, str], curve_note: str = "") -> str:
    curves = {r.name: (list(r.curve), list(r.curve.values())) for r in reports if r.curve}
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters["percent"] = "{:.1%}".format
    template = resources.files(__package__).joinpath("page.html").read_text("utf-8")
    return environment.from_string(template).render(
        reports=reports,
        pictures=[_examples(report) for report in reports],
        curve=_embedded(plots.curves(curves)) if curves else None,
        curve_note=curve_note,
        versions=versions,
    )


def _examples(report: Any) -> str | None:
    if not report.examples:
        return None
    pairs = np.array(
        [[each.clean for each in report.examples], [each.adversarial for each in report.examples]]
    )
    if pairs.ndim != 4 and not (pairs.ndim == 5 and pairs.shape[-1] in (1, 3)):
        return None  # not images
    titles = [(report.class_name(e.label), report.class_name(e.predicted)) for e in report.examples]
    clean, attacked = as_pictures(pairs)
    return _embedded(plots.comparison(clean, attacked, titles))


def _embedded(figure: Figure) -> str:
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=100)
    return "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()
