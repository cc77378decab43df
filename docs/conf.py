"""Sphinx's settings for the site, which ``./run docs`` builds.

The source folder is the repository's root, so a relative link means the same as it does on GitHub.
"""

import shutil

import skshap_gpu

project = "skshap_gpu"
release = skshap_gpu.__version__
extensions = ["myst_parser", "numpydoc", "sphinx.ext.autodoc", "sphinx.ext.autosummary"]

root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "CONTRIBUTING.md", "docs", "docs/**"]
templates_path = ["docs/_templates"]  # autosummary looks for it in the source folder
nitpicky = True  # a reference that leads nowhere is a warning
smartquotes = False  # an option such as "auto" has to survive copying
myst_heading_anchors = 4

autodoc_mock_imports = ["cloudpickle", "dask", "matplotlib", "pandas", "pyarrow", "pyspark", "shap"]
autodoc_typehints = "none"  # the docstrings give the types in words
numpydoc_show_class_members = False
toc_object_entries_show_parents = "hide"

html_theme = "pydata_sphinx_theme"
html_title = f"{project} {release}"
html_static_path = ["_static"]
html_css_files = ["site.css"]
html_show_copyright = html_show_sourcelink = False
html_theme_options = {"header_links_before_dropdown": 6, "show_toc_level": 2}
# These sections have one page each, so their list of pages would be empty.
html_sidebars = {
    page: [] for page in ("docs/examples", "docs/benchmarks", "CHANGELOG", "CONTRIBUTING")
}

TOP_BAR = """
```{toctree}
:hidden:

User guide <docs/index>
API <docs/api>
docs/examples
docs/benchmarks
CHANGELOG
CONTRIBUTING
```
"""


def add_the_top_bar(app, page, source):
    """The README is the front page. GitHub would show a toctree in the file itself as code."""
    if page == root_doc:
        source[0] += TOP_BAR


def shorten_inherited(app, kind, name, member, options, lines):
    """scikit-learn's docstrings refer to its own site, which a build with no network cannot do."""
    if kind == "method" and member.__module__.startswith("sklearn."):
        lines[:] = [f"{member.__doc__.strip().splitlines()[0]} Inherited from scikit-learn."]


def add_an_index(app, error):
    if error is None:
        shutil.copy(app.outdir / f"{root_doc}.html", app.outdir / "index.html")


def setup(app):
    app.connect("source-read", add_the_top_bar)
    app.connect("autodoc-process-docstring", shorten_inherited)
    app.connect("build-finished", add_an_index)
