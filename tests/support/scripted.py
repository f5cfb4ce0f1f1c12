"""Running a module both in TorchScript and, from its saved file, in Fuseline."""

import copy
import io
import warnings
import zipfile

import torch

import fuseline


def saved(module, **options):
    """The bytes of a module's or a function's TorchScript archive."""
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        is_scripted = isinstance(module, (torch.jit.ScriptModule, torch.jit.ScriptFunction))
        torch.jit.save(module if is_scripted else torch.jit.script(module), file, **options)
    return file.getvalue()


def edited(archive, change):
    """An archive in which `change(name, data)` has replaced each record."""
    file = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(archive)) as old, zipfile.ZipFile(file, "w") as new:
        for name in old.namelist():
            new.writestr(name, change(name, old.read(name)))
    return file.getvalue()


def reference_of(archive):
    with warnings.catch_warnings(action="ignore"):
        return torch.jit.load(io.BytesIO(archive))


def assert_same(actual, expected, tolerance=1e-5):
    if isinstance(expected, torch.Tensor):
        torch.testing.assert_close(actual, expected.detach(), rtol=tolerance, atol=tolerance, equal_nan=True)
    elif isinstance(expected, dict):
        assert list(actual) == list(expected)
        assert_same(list(actual.values()), list(expected.values()), tolerance)
    elif isinstance(expected, (list, tuple)):
        assert isinstance(actual, list) == isinstance(expected, list) and len(actual) == len(expected)
        assert getattr(actual, "_fields", None) == getattr(expected, "_fields", None)
        for ours, theirs in zip(actual, expected, strict=True):
            assert_same(ours, theirs, tolerance)
    else:
        assert type(actual) is type(expected)
        assert actual == expected or abs(actual - expected) <= tolerance


def check(module, *calls, strict=True):
    """Make the same calls on both, comparing results and what became of the arguments. Gives Fuseline's model."""
    archive = module if isinstance(module, bytes) else saved(module)
    model, reference = fuseline.load(archive, threads=1, strict=strict), reference_of(archive)
    for call in calls:
        ours, theirs = (copy.deepcopy(call if isinstance(call, tuple) else (call,)) for _ in range(2))
        with torch.no_grad(), torch.jit.optimized_execution(False):
            expected = reference(*theirs)
        assert_same(model(*ours), expected)
        assert_same(ours, theirs)
    return model


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))
