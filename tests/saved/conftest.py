import pytest


@pytest.fixture
def no_recipes(monkeypatch):
    """So that a model compiles unless its own entry serves it."""
    monkeypatch.setattr("fuseline.runtime.store.recorder.Recorder.write", lambda *given: None)
