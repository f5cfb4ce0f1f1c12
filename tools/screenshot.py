"""Takes docs/explain.png again: the page of `fuseline explain` for the benchmark's ResNet-50.

    python tools/screenshot.py

Needs Chromium and the `bench` extra. The page shows times, so run it on a quiet machine.
"""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
WIDTH, HEIGHT = 1360, 1012


def main() -> None:
    sys.path.insert(0, str(ROOT / "benchmarks"))
    from race import MODELS, exported

    model, picture = exported("resnet50", MODELS).with_suffix(".onnx"), ROOT / "docs" / "explain.png"
    with tempfile.TemporaryDirectory() as folder:
        page = Path(folder) / "report.html"
        subprocess.run([sys.executable, "-m", "fuseline", "explain", model, "-o", page], check=True)
        options = ["--headless", "--disable-background-networking", "--hide-scrollbars", "--log-level=3"]
        options += [f"--user-data-dir={folder}/profile", f"--window-size={WIDTH},{HEIGHT}", f"--screenshot={picture}"]
        options += ["--no-sandbox"] * (os.geteuid() == 0)  # Chromium has no sandbox for root.
        subprocess.run(["chromium", *options, page.as_uri()], check=True, timeout=120)


if __name__ == "__main__":
    main()
