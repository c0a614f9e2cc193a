"""Runs the body of each test in worker processes, one per rank.

`@pytest.mark.ranks(1, 3)` runs a test at world size 1 and again at 3; the default is 1. The `rank`
fixture provides the rank's index and the world size. Test parameters are pickled. A test marked
`launcher` runs in the pytest process and starts its own subprocesses.

Tests are skipped if a package is missing or too old. `@pytest.mark.needs("torch>=2.3", "peft")`
declares the requirements of one test, or of a file as its `pytestmark`. A file with a top-level
import of one of OPTIONAL_PACKAGES needs no marker: the entire file is skipped.
"""

import importlib.metadata
import os
import traceback
from pathlib import Path

import pytest
from packaging.requirements import Requirement

os.environ.update(GLOO_SOCKET_IFNAME="lo", HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1")
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # Ranks fork, so imports must not start CUDA.
pytest.register_assert_rewrite("support")

from support.gpu import require_gpu  # noqa: E402
from support.ranks import Rank, RankError, RankPool  # noqa: E402

POOL_KEY = pytest.StashKey[RankPool]()
OPTIONAL_PACKAGES = {"accelerate", "datasets", "peft", "tokenizers", "transformers", "trl"}


class OptionalDependencyModule(pytest.Module):
    def collect(self):
        try:
            return super().collect()
        except self.CollectError as error:
            cause = error.__cause__
            if isinstance(cause, ModuleNotFoundError) and cause.name in OPTIONAL_PACKAGES:
                importer = Path(traceback.extract_tb(cause.__traceback__)[-1].filename)
                # If shardline itself imports it, that is a failure.
                if importer.is_relative_to(Path(__file__).parent):
                    reason = f"{self.path.name} needs {cause.name}, which is not installed"
                    pytest.skip(reason, allow_module_level=True)
            raise


def get_skip_reason(requirement):
    try:
        version = importlib.metadata.version(requirement.name)
    except importlib.metadata.PackageNotFoundError:
        return f"needs {requirement}, which is not installed"
    if not requirement.specifier.contains(version, prereleases=True):
        return f"needs {requirement}, but found {version}"
    return None


def pytest_pycollect_makemodule(module_path, parent):
    return OptionalDependencyModule.from_parent(parent, path=module_path)


def pytest_collection_modifyitems(items):
    for item in items:
        for marker in list(item.iter_markers("needs")):
            for reason in filter(None, map(get_skip_reason, map(Requirement, marker.args))):
                item.add_marker(pytest.mark.skip(reason=reason))


def pytest_configure(config):
    config.addinivalue_line("markers", "ranks(*sizes): run the test at each world size")
    config.addinivalue_line("markers", "launcher: run the test in pytest's own process")
    config.addinivalue_line("markers", "needs(*requirements): skip unless these are installed")
    config.stash[POOL_KEY] = RankPool()
    config.add_cleanup(config.stash[POOL_KEY].stop)


def pytest_runtest_logreport(report):
    """Prints each failure immediately: a run that is killed on timeout prints no summary."""
    if report.failed and os.environ.get("SHARDLINE_TEST_DEVICE"):
        print(f"\n{report.nodeid}\n{report.longreprtext}", flush=True)


def pytest_generate_tests(metafunc):
    if marker := metafunc.definition.get_closest_marker("ranks"):
        metafunc.parametrize("rank", marker.args, indirect=True, ids="{}ranks".format)


@pytest.fixture
def rank(request, tmp_path):
    return Rank(getattr(request, "param", 1), tmp_path)


@pytest.fixture(scope="session")
def gpu():
    require_gpu()


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if pyfuncitem.get_closest_marker("launcher"):
        return None
    try:
        pyfuncitem.config.stash[POOL_KEY].run(pyfuncitem.obj, pyfuncitem.funcargs)
    except RankError as error:
        raise pytest.fail.Exception(str(error), pytrace=False) from None
    return True
