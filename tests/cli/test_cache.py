"""`fuseline cache`."""

from fuseline.runtime.store.cache import finish_writing


def test_it_lists_and_clears_only_its_own_files(command, cache_folder, monkeypatch):
    assert "entries  0" in command("cache").out
    command("bench model.onnx --seconds 0.01")
    finish_writing()
    (cache_folder / "notes.txt").write_text("mine")
    listed = command("cache").out
    assert str(cache_folder) in listed and "entries  3" in listed
    assert "compiled model 'model.onnx'" in listed and "kernels that models share" in listed
    assert "code for other weights" in listed
    assert "size     0 bytes" in command("cache --clear").out
    assert [path.name for path in cache_folder.iterdir()] == ["notes.txt"]
    monkeypatch.setenv("FUSELINE_CACHE_MB", "0")
    assert "FUSELINE_CACHE_MB is 0" in command("cache", status=1).err
