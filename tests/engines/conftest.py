import pytest

from skshap_gpu._planning._request import Tuning

# Tables for every leaf that fits, for a few patches' worth of them, or for none. Or, against a
# background, the descent.
TUNINGS = {
    "tables": Tuning(method="tables"),
    "both": Tuning(method="tables", table_bytes=6000),
    "walk": Tuning(method="walk"),
    "descent": Tuning(method="descent"),
}
NEED_A_BACKGROUND = {"descent"}


@pytest.fixture(params=[name for name in TUNINGS if name not in NEED_A_BACKGROUND])
def method(request):
    return TUNINGS[request.param]


@pytest.fixture(params=TUNINGS)
def background_method(request):
    return TUNINGS[request.param]
