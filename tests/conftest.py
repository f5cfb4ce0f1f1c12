import pickle
import shutil

import pytest
from support.seeded import reseed


def pytest_collectstart():
    """Some modules draw their data as they are imported."""
    reseed()


@pytest.fixture(autouse=True)
def _same_data_in_any_order():
    reseed()


@pytest.fixture(autouse=True)
def _no_kernels_of_a_patched_compiler():
    """A kernel is found again by its graph, which is right only while the generators stay as they are."""
    from fuseline.codegen.code_store import RECENT_CODE

    descriptions = [key for key, data in RECENT_CODE.items.items() if data.startswith(pickle.PROTO)]
    for key in descriptions:
        RECENT_CODE.discard(key)


@pytest.fixture(scope="session", autouse=True)
def _no_cache_between_tests():
    """A fixture that outlives a test must not reach the user's own cache either."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FUSELINE_CACHE_MB", "0")
        yield


@pytest.fixture(autouse=True)
def cache_folder(tmp_path_factory, monkeypatch, request):
    """An empty disk cache for each test."""
    from fuseline.runtime.store.cache import finish_writing

    folder = tmp_path_factory.getbasetemp() / f"cache-{id(request.node):x}"
    monkeypatch.setenv("FUSELINE_CACHE_DIR", str(folder))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(folder.with_name(f"{folder.name}-torch")))
    monkeypatch.delenv("FUSELINE_CACHE_MB")
    yield folder
    finish_writing()
    shutil.rmtree(folder, ignore_errors=True)
