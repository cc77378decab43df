"""The docstrings, the examples, the notebook and the guides all run."""

import doctest
import os
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from transformer_helpers import classes_of, people, run_without

import skshap_gpu

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
# By script: what it prints, and what else it needs.
JOBS = {
    "linear_model": (r"Test log loss: 0\.[0-3]", ()),
    "clustering": (r"Cluster 3: \d+ rows", ()),
    "feature_selection": (r"Kept: (?!.*noise)\w.*\n", ()),
    "reason_codes": (r"because of:\n  .+ = .+ \(-\d", ()),
    "plots": (r"Wrote .*scatter\.png", ("shap", "matplotlib")),
    "report": (r"Wrote report\.html", ("shap", "matplotlib", "jinja2")),
}


@pytest.fixture(autouse=True)
def _empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "Agg")


def blocks_of(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.S)


@pytest.mark.parametrize("name", skshap_gpu.__all__)
def test_docstrings(name):
    if name in ("ShapReport", "ShapTransformer"):
        pytest.importorskip("shap")
    if name == "ShapReport":
        pytest.importorskip("jinja2")
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS)
    names = {"ShapTransformer": skshap_gpu.ShapTransformer}
    for test in doctest.DocTestFinder().find(getattr(skshap_gpu, name), module=False, globs=names):
        runner.run(test)
    failed, attempted = runner.summarize()
    assert attempted
    assert not failed


def run_example(name, monkeypatch, *arguments):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(sys, "argv", [name, *arguments])
    runpy.run_path(str(EXAMPLES / f"{name}.py"))


def test_every_example_is_tested():
    scripts = {path.stem for path in EXAMPLES.glob("*.py")}
    assert scripts == {*JOBS, "example_data", "interactions", "quickstart"}


@pytest.mark.slow
def test_the_first_steps_need_no_optional_package():
    """The README, the tutorial and the quickstart share a process, which is slow to start."""
    optional = ("catboost", "matplotlib", "pandas", "polars", "pyarrow", "shap", "xgboost")
    *lessons, _plots = blocks_of("docs/tutorial.md")
    script = (EXAMPLES / "quickstart.py").read_text(encoding="utf-8")
    programs = ["".join(blocks_of("README.md")), "".join(lessons), script]
    code = f"[(exec(program, {{}}), print('====')) for program in {programs!r}]"
    readme, tutorial, quickstart, _ = run_without(optional, code).split("====\n")

    total, prediction = map(float, re.findall(r"\[(.*?)\]", readme))
    assert total == pytest.approx(prediction, abs=0.01)

    # The trees, and so the numbers, differ a little between releases of scikit-learn.
    shown, number = "".join(blocks_of("docs/tutorial.md", "text")), re.compile(r"-?\d+\.\d+")
    assert number.sub("", tutorial) == number.sub("", shown)
    found, expected = (np.array(number.findall(text), float) for text in (tutorial, shown))
    np.testing.assert_allclose(found, expected, rtol=0.1, atol=0.02)

    assert re.search(r"within \de-0[5-9].*accuracy.*: 0\.9.*Device: [CG]PU", quickstart, re.S)


@pytest.mark.slow
@pytest.mark.parametrize("arguments", [(), ("people.csv",)], ids=["bundled data", "csv"])
@pytest.mark.parametrize("name", JOBS)
def test_jobs(name, arguments, monkeypatch, capsys):
    printed, packages = JOBS[name]
    for package in packages:
        pytest.importorskip(package)
    X, y = people(400)
    X.assign(target=classes_of(y, [0, 1])).to_csv("people.csv", index=False)
    run_example(name, monkeypatch, *arguments)
    assert re.search(printed, capsys.readouterr().out)


def test_the_interactions_example_finds_the_true_pair(monkeypatch, capsys):
    run_example("interactions", monkeypatch)
    assert re.search(r"shap_x5\*x5 .*\n  shap_x0\*x1 ", capsys.readouterr().out)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*non-interactive")
@pytest.mark.parametrize(
    ("page", "packages", "result"),
    [
        ("tutorial", ("shap", "matplotlib"), "explanation"),
        ("usage", (), "restored"),
        ("background", (), "banzhaf"),
        ("models", (), "folds"),
        ("libraries", (), "stump"),
        ("selection", (), "selector"),
        ("effects", ("matplotlib",), "never_falls"),
        ("report", ("shap", "matplotlib", "jinja2"), "report"),
        ("scale", ("pyarrow",), "table"),
        ("recipes", ("xgboost", "shap", "matplotlib"), "errors"),
        ("coming-from-shap", ("xgboost", "shap", "matplotlib"), "losses"),
    ],
)
def test_guides(page, packages, result):
    for package in packages:
        pytest.importorskip(package)
    names = {}
    for block in blocks_of(f"docs/{page}.md"):
        if 'parquet("data/rows")' not in block:  # those run on clusters, in tests/clusters
            exec(block, names)
    assert result in names


@pytest.mark.slow
def test_the_reason_codes_recipe_takes_sixty_features():
    pytest.importorskip("xgboost")
    text = (ROOT / "docs" / "recipes.md").read_text(encoding="utf-8")
    code = re.search(r"## Reason codes.*?```python\n(.*?)```", text, re.S)[1]
    X = pd.DataFrame(np.random.default_rng(0).normal(size=(1000, 60))).add_prefix("x")
    y = (X.sum(axis=1) > 0) * 1
    names = {"X": X, "X_train": X, "y_train": y, "X_test": X[:9]}
    exec("from skshap_gpu import ShapTransformer\n" + code, names)
    reasons, declined = names["reasons"], names["declined"]
    values, errors = reasons.shap_values(declined, return_std=True)
    assert np.count_nonzero(errors.any(axis=0)) > 40
    expected = names["model"].predict_proba(declined)[:, 1]
    np.testing.assert_allclose(values.sum(axis=1) + reasons.expected_value_, expected, atol=1e-5)


def test_the_printed_plans_are_those_of_today(capsys):
    text = (ROOT / "docs" / "how-it-works.md").read_text(encoding="utf-8")
    code, shown = re.search(r"```python\n(.*?)```\n\n```text\n(.*?)```", text, re.S).groups()
    exec(code, {})
    # The trees, and so the costs, differ a little between releases of scikit-learn.
    printed, shown = (
        re.findall(r"^ *(\S+ +\S+ +\S+ +\S+)", t, re.M) for t in (capsys.readouterr().out, shown)
    )
    assert printed == shown


def test_the_manual_of_the_code_names_files_that_exist():
    text = (ROOT / "docs" / "how-it-works.md").read_text(encoding="utf-8")
    folders = ("skshap_gpu", "csrc", "tests")
    files = [path.as_posix() for folder in folders for path in (ROOT / folder).rglob("*")]
    names = set(re.findall(r"`([\w/]+\.(?:pyi?|h|cu|cpp))`", text))
    assert {name for name in names if not any(file.endswith(f"/{name}") for file in files)} == set()


def test_the_reference_lists_every_parameter():
    text = (ROOT / "docs" / "reference.md").read_text(encoding="utf-8")
    assert set(skshap_gpu.ShapTransformer().get_params()) <= set(re.findall(r"\| `(\w+)` \|", text))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_to_a_file_and_a_heading(page):
    for link in re.findall(r"\]\(([^)]+)\)", page.read_text(encoding="utf-8")):
        name, _, anchor = link.partition("#")
        target = page.parent / (name or page.name)
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


@pytest.mark.slow
def test_the_notebook(monkeypatch):
    for package in ("ipykernel", "matplotlib", "shap"):
        pytest.importorskip(package)
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    monkeypatch.delenv("MPLBACKEND")
    # The kernel may be registered as plain "python", which has to be this one.
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    notebook = nbformat.read(EXAMPLES / "tour.ipynb", as_version=4)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    nbclient.NotebookClient(notebook).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert sum("image/png" in output.get("data", ()) for output in outputs) == 2
    assert any("SHAP: " in str(output) for output in outputs)  # the progress bar
    assert [output["text"] for output in outputs if "Warning" in output.get("text", "")] == []
