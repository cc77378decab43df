"""A report's page says what the transformer's own methods do, and keeps text as text."""

import base64
import html
import pickle
import re
import sys
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMRegressor
from sklearn.exceptions import NotFittedError
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.pipeline import make_pipeline
from sklearn.tree import DecisionTreeRegressor
from transformer_helpers import classes_of, numbers, one_hot, people, quick, small_model

from skshap_gpu import ShapReport, ShapTransformer
from skshap_gpu._report import _figures

pytest.importorskip("jinja2")
pytest.importorskip("shap")
pyplot = pytest.importorskip("matplotlib.pyplot")


@pytest.fixture
def no_pictures(monkeypatch):
    """Saving the figures takes most of a report's time."""
    monkeypatch.setattr(_figures, "_as_address", lambda axes: "")


def page_of(*arguments, **options):
    frame = ShapReport(*arguments, **options)._repr_html_()
    return html.unescape(re.search('srcdoc="(.*?)"', frame, re.S)[1])


def part(page, heading):
    """Returns the text from a heading to the end of its section or card."""
    markup = re.search(rf"<h(\d)>{heading}.*?(?=<h\1|</section>)", page, re.S)[0]
    return " ".join(
        html.unescape(re.sub("<.*?>", " ", markup.replace("<wbr>", "")))
        .replace("\u2212", "-")
        .split()
    )


def number_after(label, text):
    return float(re.search(rf"{re.escape(label)} ([-+]?\d[\d.]*) ", text + " ")[1])


@pytest.mark.usefixtures("no_pictures")
def test_the_numbers_are_those_of_all_rows():
    X, y = people(1500)
    X.index += 5000
    transformer = quick(interactions=2).fit(X, y)
    page = page_of(transformer, X, by="town", max_features=2)
    values = pd.DataFrame(transformer.shap_values(X), X.index, X.columns)
    outputs = pd.Series(transformer.predict_output(X), X.index)
    for name, size in values.abs().mean().nlargest(2).items():
        assert number_after(name, part(page, "Importance")) == pytest.approx(size, abs=0.006)
    for heading, row in {"Highest": outputs.idxmax(), "Lowest": outputs.idxmin()}.items():
        card = part(page, heading)
        assert number_after("Row", card) == row
        shown = number_after(f"age = {X.loc[row, 'age']:.6g}", card)
        assert shown == pytest.approx(values.loc[row, "age"], abs=0.006)
    shifts = values[X["town"] == "south"].mean() - values.mean()
    assert number_after("town", part(page, "south")) == pytest.approx(shifts["town"], abs=0.006)
    assert float(re.search(r"difference is (\S+),", page)[1]) < 1e-5


@pytest.mark.usefixtures("no_pictures")
def test_directions_and_the_strongest_pair():
    X = pd.DataFrame(np.random.default_rng(0).normal(size=(400, 3)), columns=["up", "down", "u"])
    y = 3 * X["up"] - X["down"] + X["u"] ** 2 + 4 * (X["up"] > 0) * (X["down"] < 0)
    model = LGBMRegressor(n_estimators=20, monotone_constraints=[1, -1, 0], verbose=-1).fit(X, y)
    page = page_of(ShapTransformer(model).fit(X), X)
    assert "only rises" in part(page, r"\d. <bdi>up<")
    assert "only falls" in part(page, r"\d. <bdi>down<")
    assert "both rises and falls" in part(page, r"\d. <bdi>u<")
    assert part(page, "Strength").startswith("Strength (prediction) up with down")


@pytest.mark.usefixtures("no_pictures")
def test_a_dip_between_the_drawn_points_is_found():
    X = np.arange(400.0)[:, None]
    y = np.where(X[:, 0] == 203, 190, X[:, 0])
    page = page_of(ShapTransformer(DecisionTreeRegressor().fit(X, y)).fit(X), X)
    assert "both rises and falls" in part(page, "1. ")


@pytest.mark.usefixtures("no_pictures")
def test_a_feature_that_misleads_comes_first_among_the_errors():
    X, _ = numbers()
    transformer = quick(background=20).fit(X, X[:, 0] + X[:, 1])
    truth = X[:, 0] - X[:, 1]
    card = part(page_of(transformer, X, truth, max_features=2), "All of these rows")
    values, _ = transformer.loss_values(X, truth)
    assert number_after("x1", card) == pytest.approx(values[:, 1].mean(), abs=0.006)
    assert card.index("x1 +") < card.index("x0 -")


@pytest.mark.slow
def test_names_stay_text_and_nothing_of_the_users_changes(tmp_path):
    X, y = people(120)
    name, label = "<script>alert(1)</script>_<b> $\\frac{$", "<b>$東京$\x01\n"
    X = X.assign(town=np.where(y > np.median(y), label, "other")).rename(columns={"town": name})
    y = classes_of(y, ["<i>", "$", "x"])
    transformer, figures, state = quick().fit(X, y), pyplot.get_fignums(), np.random.get_state()  # noqa: NPY002
    with pyplot.rc_context({"text.usetex": True}):
        report = ShapReport(transformer, X, y, by=name, max_features=2, title="</title>\ud800")
        assert pyplot.rcParams["text.usetex"]
    assert pyplot.get_fignums() == figures
    np.testing.assert_equal(np.random.get_state(), state)  # noqa: NPY002
    pickle.loads(pickle.dumps(report)).save(path := tmp_path / "report.html")
    page = path.read_text("utf-8")
    assert html.escape(name) in page
    assert not re.search("<script|<b>|<i>|</title></title>|https?:", page)
    sources = re.findall('src="data:image/svg.xml;base64,(.*?)"', page)
    assert len(sources) == page.count("src=") >= 7
    pictures = [ElementTree.fromstring(base64.b64decode(source)) for source in sources]
    assert any("<b>$東京$" in picture.itertext() for picture in pictures)


@pytest.mark.slow
@pytest.mark.usefixtures("no_pictures")
def test_many_segments_are_joined_in_a_polars_frame():
    X, y = numbers()
    X = pytest.importorskip("polars").DataFrame(X)
    page = page_of(quick().fit(X, y), X, by=np.maximum(np.arange(200), 50), max_features=1)
    assert number_after("Rows", part(page, "50<")) == 51
    assert number_after("Rows", part(page, "The 139 smaller segments")) == 139


@pytest.mark.usefixtures("no_pictures")
def test_a_feature_that_a_pipeline_makes_has_the_curve_of_its_column():
    X, _ = people()
    model = make_pipeline(one_hot(0), small_model("forest")).fit(X, X["town"] == "south")
    page = page_of(ShapTransformer(model).fit(X), X, max_features=1)
    assert "made from the column town" in part(page, "1. ")


@pytest.mark.usefixtures("no_pictures")
def test_parts_that_a_model_cannot_give_say_why():
    documents, y = ["late and broken", "quick", "broken again", "late"] * 10, np.eye(2)[[0, 1] * 20]
    model = make_pipeline(TfidfVectorizer(), DecisionTreeRegressor()).fit(documents, y)
    page = page_of(ShapTransformer(model).fit(documents), documents, y)
    assert "no effect curve. Documents have no columns" in part(page, "1. ")
    assert "separate targets" in part(page, "The features behind")


def test_bad_arguments(monkeypatch):
    X, y = numbers()
    transformer = quick().fit(X, y := classes_of(y, ["no", "yes"]))
    for arguments, options, error, message in [
        ((transformer.estimator_, X), {}, TypeError, r"pass ShapTransformer\(model\)"),
        ((quick(), X), {}, NotFittedError, "not fitted"),
        ((transformer, X[:0]), {}, ValueError, "no rows"),
        ((transformer, X, y[:5]), {}, ValueError, "one entry for each"),
        ((transformer, X, np.arange(200)), {}, ValueError, "the model's classes are"),
        ((transformer, X), {"by": "town"}, ValueError, "by must hold"),
        ((transformer, X), {"max_features": 0}, ValueError, "max_features must be"),
        ((transformer, X), {"title": 1}, TypeError, "title must be"),
    ]:
        with pytest.raises(error, match=message):
            ShapReport(*arguments, **options)
    monkeypatch.setitem(sys.modules, "jinja2", None)
    with pytest.raises(ImportError, match="`plots` extra"):
        ShapReport(transformer, X)


@pytest.mark.usefixtures("no_pictures")
def test_a_row_is_named_by_each_level_of_its_index():
    X, y = people()
    X.index = pd.MultiIndex.from_product([["shop"], range(5000, 5000 + len(X))])
    page = page_of(quick().fit(X, y), X, max_features=1)
    assert re.search(r"Row shop, 5\d{3} ", part(page, "Highest"))
