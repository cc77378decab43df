"""Which cards are used, with a stand-in for CuPy."""

import os
import sys
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import pytest

from skshap_gpu._engines import _devices
from skshap_gpu._engines._devices import choose_engine
from skshap_gpu._engines._engine import CpuEngine

pytestmark = pytest.mark.filterwarnings("error")
TARGETS = {(12, 6): (50, 60, 70, 75, 80, 90), (13, 0): (75, 80, 90, 100, 120)}


@pytest.fixture
def install(monkeypatch):
    def install(nvrtc, *capabilities):
        cuda = SimpleNamespace(
            nvrtc=SimpleNamespace(
                getVersion=lambda: nvrtc, getSupportedArchs=lambda: TARGETS[nvrtc]
            ),
            runtime=SimpleNamespace(getDeviceCount=lambda: len(capabilities), getDevice=lambda: 0),
        )
        cards = [{"major": number // 10, "minor": number % 10} for number in capabilities]
        cuda.runtime.getDeviceProperties = cards.__getitem__
        cupy = SimpleNamespace(cuda=cuda, __spec__=ModuleSpec("cupy", None))
        monkeypatch.setitem(sys.modules, "cupy", cupy)
        return cuda

    monkeypatch.setattr(_devices, "_find_gpus", _devices._find_gpus.__wrapped__)
    monkeypatch.setattr(_devices, "_start_engine", lambda devices: devices)
    return install


@pytest.mark.parametrize(("nvrtc", "capability"), [((12, 6), 60), ((13, 0), 75), ((13, 0), 121)])
def test_a_card_that_nvrtc_compiles_for(install, nvrtc, capability):
    install(nvrtc, capability)
    assert choose_engine("auto") == (0,)


@pytest.mark.parametrize(
    ("nvrtc", "capability", "message"),
    [((13, 0), 70, r"7\.0.*NVRTC 13\.0.*cuda12 extra"), ((12, 6), 120, r"12\.0.*Upgrade")],
)
def test_a_card_that_nvrtc_cannot_compile_for(install, nvrtc, capability, message):
    install(nvrtc, capability)
    with pytest.warns(RuntimeWarning, match=message):
        assert isinstance(choose_engine("auto"), CpuEngine)
    with pytest.raises(RuntimeError, match=message):
        choose_engine("cuda")


def test_an_old_card_beside_a_new_one(install):
    install((13, 0), 60, 90)
    assert choose_engine("cuda:1") == (1,)
    with pytest.warns(RuntimeWarning, match="GPU 0"):
        assert isinstance(choose_engine("auto"), CpuEngine)
    with pytest.raises(RuntimeError, match="GPU 0"):
        choose_engine(["cuda:1", "cuda:0"])


@pytest.mark.parametrize("driver_file", ["/dev/nvidiactl", "/dev/dxg", "nvcuda.dll", None])
def test_a_missing_library_is_reported_wherever_there_is_a_gpu(install, monkeypatch, driver_file):
    def fail():
        raise OSError("libnvrtc.so: cannot open shared object file")

    install((13, 0), 90).nvrtc.getSupportedArchs = fail
    with monkeypatch.context() as patch:
        patch.setattr(os.path, "exists", lambda path: path.endswith(driver_file or "none"))
        gpus = _devices.find_gpus()
    assert not gpus.count
    assert gpus.is_broken == ("libnvrtc" in gpus.problem) == (driver_file is not None)
