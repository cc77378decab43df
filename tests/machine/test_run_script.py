"""``./run`` picks the CuPy that suits the driver and the cards, which are stand-ins here."""

import os
import subprocess
from pathlib import Path

import pytest

RUN = Path(__file__).parents[2] / "run"
OLD_BANNER = "| NVIDIA-SMI 580.65.06    Driver Version: 580.65.06    CUDA Version: {}     |"
NEW_BANNER = "| NVIDIA-SMI 615.71.09    KMD Version: 615.71.09     CUDA UMD Version: {}     |"


def write_script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


@pytest.mark.parametrize(
    ("banner", "capabilities", "extra"),
    [
        (OLD_BANNER.format("13.0"), "9.0", "[cuda13]"),
        (NEW_BANNER.format("13.4"), "12.0 7.5", "[cuda13]"),
        (OLD_BANNER.format("12.4"), "8.0", "[cuda12]"),
        (OLD_BANNER.format("13.0"), "7.0", "[cuda12]"),
        (OLD_BANNER.format("13.0"), "10.0 6.0", "[cuda12]"),
        (OLD_BANNER.format("13.0"), "N/A", "[cuda13]"),
        (OLD_BANNER.format("11.8"), "7.5", ""),
        ("NVIDIA-SMI has failed", "", ""),
    ],
)
def test_the_extra_that_is_installed(banner, capabilities, extra, tmp_path):
    programs = tmp_path / "bin"
    programs.mkdir()
    answer = f'if [ $# = 0 ]; then echo "{banner}"; else printf "%s\\n" {capabilities}; fi'
    write_script(programs / "nvidia-smi", answer)
    write_script(programs / "python", 'echo "$@"')
    path = f"{programs}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "VENV": str(tmp_path)}
    printed = subprocess.check_output([RUN, "example"], env=environment, text=True)
    assert f"--editable {RUN.parent}{extra}\n" in printed
    assert ("--yes cupy-cuda13x" in printed) == (extra == "[cuda12]")


@pytest.mark.parametrize("commands", [("example", "tests"), ("tests", "example")])
def test_only_the_first_command_compiles(commands, tmp_path):
    (programs := tmp_path / "bin").mkdir()
    for name in ("python", "pytest", "nvidia-smi"):
        write_script(programs / name, 'echo "$@"')
    environment = os.environ | {"PATH": f"{programs}:{os.environ['PATH']}", "VENV": str(tmp_path)}
    printed = [
        subprocess.check_output([RUN, command], env=environment, text=True)
        for command in commands * 2
    ]
    assert ["--editable" in text for text in printed] == [True, False, False, False]
    assert "".join(printed).count("[test]") == 1


@pytest.mark.parametrize(("flags", "ending"), [([], "-m not slow -x"), (["--all"], "loadfile -x")])
def test_slow_tests_run_only_on_request(flags, ending, tmp_path):
    (programs := tmp_path / "bin").mkdir()
    for name in ("python", "pytest"):
        write_script(programs / name, 'echo "$@"')
    environment = os.environ | {"VENV": str(tmp_path)}
    printed = subprocess.check_output([RUN, "tests", *flags, "-x"], env=environment, text=True)
    assert printed.endswith(f"{ending}\n")


def test_the_docs_are_built_from_the_root_and_fail_with_sphinx(tmp_path):
    (programs := tmp_path / "bin").mkdir()
    write_script(programs / "python", 'echo "$@"')
    write_script(programs / "sphinx-build", 'pwd; echo "$@"; exit 1')
    environment = os.environ | {"VENV": str(tmp_path)}
    done = subprocess.run(
        [RUN, "docs"], env=environment, cwd=tmp_path, text=True, capture_output=True
    )
    *_, installed, folder, options = done.stdout.splitlines()
    assert installed.endswith("docs]")
    assert Path(folder).samefile(RUN.parent)
    assert "--fail-on-warning" in options
    assert done.returncode == 1
