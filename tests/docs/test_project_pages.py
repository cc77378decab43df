"""The site's list of names, the changelog and the guide for contributors agree with the code."""

import re
from pathlib import Path

import skshap_gpu

ROOT = Path(__file__).parents[2]


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def test_the_version_is_the_changelogs_newest(capsys):
    assert skshap_gpu.__version__ == re.search(r"^## (\S+)", read("CHANGELOG.md"), re.M)[1]
    skshap_gpu.show_versions()
    assert f"\nskshap-gpu    {skshap_gpu.__version__}\n" in capsys.readouterr().out


def test_the_api_reference_lists_every_public_name():
    listed = re.findall(r"^   ([\w.]+)$", read("docs/api.md"), re.M)
    modules = [path.stem for path in (ROOT / "skshap_gpu").glob("[!_]*.py")]
    assert set(listed) == {*skshap_gpu.__all__, *(f"{module}.transform" for module in modules)}


def test_contributing_names_files_that_exist():
    folders = ("skshap_gpu", "csrc", "tests", "docs")
    files = [path.as_posix() for folder in folders for path in (ROOT / folder).rglob("*")]
    names = set(re.findall(r"[` ]([\w/]+\.(?:pyi?|h|cu|cpp|npz|md))\b", read("CONTRIBUTING.md")))
    assert len(names) > 20
    assert {name for name in names if not any(file.endswith(f"/{name}") for file in files)} == set()
