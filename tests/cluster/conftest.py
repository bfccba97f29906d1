import pytest

from support import cluster as support


@pytest.fixture(scope="session")
def system():
    """The namespace in which the chart is installed."""
    with support.connect() as connected, support.installed(connected) as namespace:
        yield namespace


@pytest.fixture(scope="module")
def cluster(system, request):
    """A namespace for one module's deployments."""
    purpose = request.path.stem.removeprefix("test_").replace("_", "-")
    with system.new_namespace(purpose) as namespace:
        yield namespace
        # The next module needs the cores.
        namespace.kubectl("delete", support.CRD, "--all")
        namespace.kubectl("delete", "pods", "--all", "--grace-period=1", "--wait=false")


@pytest.fixture
def machines(system):
    """`tools/cluster`, for a test that harms nodes or reaches into them, as none does on a user's cluster."""
    if not system.throw_away:
        pytest.skip("needs the nodes of the throw-away cluster")
    return support.machines


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed:
        for name in ("cluster", "system"):
            if namespace := item.funcargs.get(name):
                report.sections.append((f"namespace {namespace.namespace}", namespace.report()))
    return report
