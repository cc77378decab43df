import pytest

from skshap_gpu._planning._request import Tuning

# Tables for every leaf that fits, for a few patches' worth of them, or for none. Or the leaf walk,
# or the descent.
TUNINGS = {
    "tables": Tuning(method="tables"),
    "both": Tuning(method="tables", table_bytes=6000),
    "walk": Tuning(method="walk"),
    "leaves": Tuning(method="leaves"),
    "descent": Tuning(method="descent"),
}
NEED_A_BACKGROUND, NEED_NO_BACKGROUND = {"descent"}, {"leaves"}


@pytest.fixture(params=[name for name in TUNINGS if name not in NEED_A_BACKGROUND])
def method(request):
    return TUNINGS[request.param]


@pytest.fixture(params=[name for name in TUNINGS if name not in NEED_NO_BACKGROUND])
def background_method(request):
    return TUNINGS[request.param]
