import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("support")

from support.kinds import KINDS, Kind, why_no_gpu  # noqa: E402
from support.tunings import TUNINGS  # noqa: E402

from distcomm import _native  # noqa: E402
from distcomm.host import tuning  # noqa: E402

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--isa", choices=["portable", "avx2"], help="run the CPU engines on this instruction set")
    parser.addoption("--tuning", choices=TUNINGS, help="use this tuning, whatever the processor")


def pytest_configure(config):
    if config.getoption("isa"):
        _native.use_instruction_set(config.getoption("isa"))
    if config.getoption("tuning"):
        tuning.use(TUNINGS[config.getoption("tuning")])


def pytest_collection_modifyitems(config, items):
    if "large" not in config.getoption("markexpr"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("large")])
        items[:] = [item for item in items if not item.get_closest_marker("large")]
    for item in items:
        if item.get_closest_marker("gpu") and why_no_gpu():
            item.add_marker(pytest.mark.skip(reason=why_no_gpu()))


def _kind(request, name):
    if name.startswith("torch"):
        torch = pytest.importorskip("torch", reason="PyTorch is not installed")
        if KINDS[name].on_gpu and not torch.cuda.is_available():
            pytest.skip("PyTorch finds no GPU")
    return KINDS[name](seed=request.getfixturevalue("world").rank if "world" in request.fixturenames else 0)


def _params(*names):
    return [pytest.param(name, marks=[pytest.mark.gpu] if KINDS[name].on_gpu else []) for name in names]


@pytest.fixture(params=_params(*KINDS))
def kind(request) -> Kind:
    """Every array kind. All ranks share GPU 0."""
    return _kind(request, request.param)


@pytest.fixture(params=_params("numpy", "cupy"))
def device_kind(request) -> Kind:
    """One kind per device, for tests of the engines and transports, which do not know the library."""
    return _kind(request, request.param)


@pytest.fixture(params=_params("torch", "torch-cuda"))
def torch_kind(request) -> Kind:
    return _kind(request, request.param)


@pytest.fixture(params=_params("cupy", "torch-cuda"))
def gpu_kind(request) -> Kind:
    return _kind(request, request.param)


@pytest.fixture
def host(request) -> Kind:
    """NumPy alone."""
    return _kind(request, "numpy")
