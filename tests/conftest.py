import signal

import pytest

from skshap_gpu._engines._devices import find_gpus
from skshap_gpu._machine._native import instruction_sets


def skip_without_gpu():
    if not (gpus := find_gpus()).count:
        pytest.skip(f"needs a GPU: {gpus.problem}")


@pytest.fixture(autouse=True, scope="session")
def _tuned_kernels():
    """Nearly every call of a test is a short first one, which would get an untuned kernel."""
    if find_gpus().count:
        from skshap_gpu._engines._cuda import _resident

        _resident._MOST_WORK_UNTUNED = 0


@pytest.fixture
def _ctrl_c_raises():
    """A shell starts background jobs with Ctrl-C ignored."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.fixture
def cupy():
    skip_without_gpu()
    return pytest.importorskip("cupy")


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda":
        skip_without_gpu()
    return request.param


@pytest.fixture(params=[*instruction_sets(), "cuda"])
def every_device(request, monkeypatch):
    """Like ``device``, with the CPU once for each instruction set that it has."""
    if request.param == "cuda":
        skip_without_gpu()
        return "cuda"
    monkeypatch.setenv("SKSHAP_GPU_INSTRUCTION_SET", request.param)
    return "cpu"
