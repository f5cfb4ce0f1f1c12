"""`FUSELINE_LOG`: a comma-separated list of what to report on standard error."""

from __future__ import annotations

import os
import sys


def is_on(topic: str) -> bool:
    return topic in os.environ.get("FUSELINE_LOG", "").replace(",", " ").split()


def write(topic: str, message: str) -> None:
    if is_on(topic):
        print(f"fuseline: {topic}: {message}", file=sys.stderr)
