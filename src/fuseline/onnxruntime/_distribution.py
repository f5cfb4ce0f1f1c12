"""What `importlib.metadata` finds for onnxruntime after `install()`, where the real one is not installed."""

from __future__ import annotations

from importlib.metadata import Distribution
from pathlib import Path
from typing import Any

from fuseline.onnxruntime._environment import API_VERSION


class StandIn(Distribution):
    def read_text(self, filename: str) -> str | None:
        metadata = f"Metadata-Version: 2.1\nName: onnxruntime\nVersion: {API_VERSION}\nSummary: Fuseline, standing in\n"
        return metadata if filename == "METADATA" else None

    def locate_file(self, path: Any) -> Any:
        return Path(__file__).parent / path
