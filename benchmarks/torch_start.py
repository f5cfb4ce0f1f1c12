"""Where the CPU seconds go until SmolLM2's first `generate` under torch.compile returns, with empty caches and again.

python benchmarks/torch_start.py [--layers N] [--freeze] [--cache static]
"""

from __future__ import annotations

import argparse
import functools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LOADING, DYNAMO, AOT = "PyTorch: imports and weights", "PyTorch: Dynamo", "PyTorch: AOTAutograd"
READING, COMPILING, RUNNING = "Fuseline: reading graphs", "Fuseline: lowering and code", "generating"


class Ledger:
    """Charges the process's CPU time to the innermost account that is open."""

    def __init__(self) -> None:
        self.seconds = dict.fromkeys((LOADING, DYNAMO, AOT, READING, COMPILING, RUNNING), 0.0)
        self.open, self._since = [LOADING], 0.0

    def settle(self) -> None:
        self.seconds[self.open[-1]] += (now := time.process_time()) - self._since
        self._since = now

    def charge(self, account: str, owner: Any, name: str) -> None:
        function = getattr(owner, name)

        @functools.wraps(function)
        def charged(*args: Any, **named: Any) -> Any:
            self.settle()
            self.open.append(account)
            try:
                return function(*args, **named)
            finally:
                self.settle()
                self.open.pop()

        setattr(owner, name, charged)


def start(args: argparse.Namespace) -> None:
    ledger = Ledger()
    import torch
    import torch._dynamo.backends.common
    import torch._dynamo.convert_frame
    import transformers

    changes = {"num_hidden_layers": args.layers} if args.layers else {}
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, **changes)
    prompt = transformers.AutoTokenizer.from_pretrained(MODEL)("The capital of France is", return_tensors="pt")
    ledger.settle()
    ledger.open = [READING]
    from fuseline.integrations import torch_backend
    from fuseline.runtime.function import Function

    ledger.charge(DYNAMO, torch._dynamo.convert_frame, "_compile")
    ledger.charge(AOT, torch._dynamo.backends.common, "aot_module_simplified")
    ledger.charge(READING, torch_backend, "_compile")
    for name in "restore", "describe", "_build":
        ledger.charge(READING, torch_backend._CompiledGraph, name)
    ledger.charge(COMPILING, Function, "prepare")
    ledger.settle()
    ledger.open = [RUNNING]
    model.forward = torch.compile(model.forward, backend=torch_backend.backend, options={"freeze": args.freeze})
    model.generate(**prompt, max_new_tokens=8, min_new_tokens=8, do_sample=False, cache_implementation=args.cache)
    ledger.settle()
    aot = Counter(torch._dynamo.utils.counters["aot_autograd"])
    counts = {"graphs": aot["total"], "from AOTAutograd's cache": aot["autograd_cache_hit"]}
    totals = {"all": sum(ledger.seconds.values()), **counts, "compilations": torch_backend.stats.compilations}
    print(json.dumps(ledger.seconds | totals))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, help="keep only the first so many of its 30")
    parser.add_argument("--freeze", action="store_true")
    parser.add_argument("--cache", choices=("dynamic", "static"), default="dynamic", help="of keys and values")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    if (args := parser.parse_args()).child:
        return start(args)
    with tempfile.TemporaryDirectory() as folder:
        caches = {"FUSELINE_CACHE_DIR": f"{folder}/fuseline", "TORCHINDUCTOR_CACHE_DIR": f"{folder}/torch"}
        command = [sys.executable, *sys.argv, "--child"]
        outputs = [subprocess.check_output(command, env=os.environ | caches, text=True) for _ in range(2)]
    first, second = (json.loads(output.splitlines()[-1]) for output in outputs)
    print(f"{'CPU seconds':30} {'first':>8} {'second':>8}")
    for name in first:
        print(f"{name:30} {round(first[name], 1):8} {round(second[name], 1):8}")


if __name__ == "__main__":
    main()
