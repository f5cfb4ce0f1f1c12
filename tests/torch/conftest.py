import pytest
import torch


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


@pytest.fixture(autouse=True)
def no_disk_cache(cache_folder, monkeypatch):
    """Writing entries that nothing reads costs a good part of each test."""
    monkeypatch.setenv("FUSELINE_CACHE_MB", "0")
