"""`torch.compile` and `fuseline.compile` keep their code on disk, and never their weights."""

import pytest
import torch
from support.small_models import run_python

import fuseline
from fuseline.integrations.torch_backend import stats


@pytest.fixture(autouse=True)
def disk_cache(no_disk_cache, monkeypatch):
    monkeypatch.setenv("FUSELINE_CACHE_MB", "100")


def test_a_second_process_compiles_nothing_and_finds_no_weights(cache_folder):
    code = """
        import sys, torch, fuseline
        from torch._dynamo.utils import counters
        from fuseline.integrations.torch_backend import stats

        torch.manual_seed(int(sys.argv[1]))
        net = torch.nn.Sequential(torch.nn.Linear(512, 512), torch.nn.GELU())
        captured = fuseline.compile(net, torch.randn(2, 512))
        plain, frozen = (torch.compile(net, backend="fuseline", options={"freeze": x}) for x in (False, True))
        for model in plain, frozen, captured:
            for rows in 2, 5, 9:
                x = torch.randn(rows, 512)
                with torch.no_grad():
                    torch.testing.assert_close(model(x), net(x), atol=1e-4, rtol=0)
        plain(x).sum().backward()
        aot = counters["aot_autograd"]
        print(stats.compilations + captured.stats.compilations, aot["autograd_cache_miss"], aot["autograd_cache_hit"])
    """
    first, second = (list(map(int, run_python(code, seed).split())) for seed in "12")
    assert first[0] and first[1] and second == [0, 0, first[1]]
    written = [*cache_folder.iterdir(), *cache_folder.with_name(f"{cache_folder.name}-torch").rglob("*")]
    assert sum(path.stat().st_size for path in written) < 512 * 512 * 2


def compilations(module, x, **options):
    model = fuseline.compile(module, (x,), **options)
    with torch.no_grad():
        torch.testing.assert_close(model(x), module(x), atol=0.05 if options else 1e-4, rtol=0)
    return model.stats.compilations


def test_code_is_shared_only_by_weights_that_it_suits():
    class Scaled(torch.nn.Module):
        def __init__(self, scale=2.0, dtype=torch.float32):
            super().__init__()
            self.weight = torch.nn.Parameter((torch.randn(128, 128) / 16).to(dtype).float())
            self.scale = torch.nn.Parameter(torch.tensor(scale))

        def forward(self, x):
            return torch.tanh(x @ self.weight) * self.scale

    x = torch.randn(3, 128)
    assert [compilations(Scaled(), x) for _ in range(2)] == [1, 0]
    assert compilations(Scaled(scale=3.0), x) == 1  # A single number is part of the code.
    assert [compilations(Scaled(dtype=torch.bfloat16), x) for _ in range(2)] == [1, 0]  # These are stored narrow.
    assert compilations(Scaled(), x) == 0
    assert compilations(Scaled(), x, precision="int8") == 1


def test_recalled_code_can_be_saved_and_damaged_code_is_compiled_again(cache_folder, tmp_path):
    module, x = torch.nn.Linear(16, 16), torch.randn(2, 16)
    compilations(module, x)
    (model := fuseline.compile(module, (x,)))(x)
    model.save(tmp_path / "model.fsl")
    (entry,) = cache_folder.glob("*.fsl")
    entry.chmod(0o600)
    entry.write_bytes(entry.read_bytes()[:100] + b"damage" + entry.read_bytes()[106:])
    saved = fuseline.load(tmp_path / "model.fsl")
    torch.testing.assert_close(saved(x), module(x))
    assert model.stats.compilations == saved.stats.compilations == 0
    assert [compilations(module, x) for _ in range(2)] == [1, 0]


def test_a_graph_from_aot_autograd_s_cache_keeps_its_writes_layouts_and_constants():
    def step(x, total):
        total += x.sum(0)
        return (x * torch.tensor([1.0, 2.0, 3.0])).t().relu(), x[1:]

    for _ in range(2):
        torch.compiler.reset()
        before, x, ours, theirs = stats.compilations, torch.randn(4, 3), torch.ones(3), torch.ones(3)
        results = torch.compile(step, backend="fuseline")(x, ours)
        torch.testing.assert_close((*results, ours), (*step(x, theirs), theirs), check_stride=True)
    assert stats.compilations == before


def test_a_custom_operator_whose_body_has_changed_is_traced_again():
    for factor in 2, 3:
        run_python(f"""
import torch
library = torch.library.Library("mine", "DEF")
library.define("scale(Tensor x) -> Tensor")
library.impl("scale", lambda x: x * {factor}, "CompositeImplicitAutograd")
assert torch.compile(lambda x: torch.ops.mine.scale(x) + 1, backend="fuseline")(torch.ones(2))[0] == {factor + 1}
""")
