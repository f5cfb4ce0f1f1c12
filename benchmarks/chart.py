"""Draw the races that `race.py --json` recorded: each workload's median speed over its best peer's.

python benchmarks/chart.py RACE.json... > docs/performance.svg
"""

from __future__ import annotations

import json
import math
import statistics
import sys
from pathlib import Path

from race import FROM_TORCHSCRIPT, PEERS, TOLERANCE, WORKLOADS

ROW, ORIGIN, DOUBLING = 26, 250, 100  # Pixels: a bar's pitch, where 1x stands, and a factor of two.


def speedup(name: str, race: dict[str, dict[str, float]]) -> float:
    best = min(figures["ms"] for engine, figures in race.items() if engine in PEERS and figures["error"] <= TOLERANCE)
    return best / race["fuseline_pt" if name in FROM_TORCHSCRIPT else "fuseline"]["ms"]


def draw(speedups: dict[str, float]) -> str:
    bottom = ROW * (len(speedups) + 1)
    parts = [f'<rect width="720" height="{bottom + 50}" fill="white"/>']
    for power in range(-1, 5):
        x = ORIGIN + power * DOUBLING
        parts.append(f'<path d="M{x} 14V{bottom}" stroke="{"#ddd" if power else "#333"}"/>')
        parts.append(f'<text x="{x}" y="{bottom + 16}" text-anchor="middle">{2**power:g}x</text>')
    for place, (name, ratio) in enumerate(speedups.items(), 1):
        length, y, colour = math.log2(ratio) * DOUBLING, place * ROW, "#2b6cb0" if ratio >= 1 else "#c53030"
        parts.append(f'<text x="135" y="{y + 8}" text-anchor="end">{name}</text>')
        parts.append(f'<path d="M{ORIGIN} {y + 4}h{length:.0f}" stroke="{colour}" stroke-width="16"/>')
        parts.append(f'<text x="{ORIGIN + max(length, 0) + 6:.0f}" y="{y + 8}">{ratio:.2f}</text>')
    parts.append(f'<text x="400" y="{bottom + 40}" text-anchor="middle">speed over the best peer (log scale)</text>')
    size = f'width="720" height="{bottom + 50}" font-family="sans-serif" font-size="13"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *parts, "</svg>"])


if __name__ == "__main__":
    races = [json.loads(Path(path).read_text()) for path in sys.argv[1:]]
    found = {name: [speedup(name, race[name]) for race in races if name in race] for name in WORKLOADS}
    print(draw({name: statistics.median(ratios) for name, ratios in found.items() if ratios}))
