"""The arguments that name a model and say how to load it."""

from __future__ import annotations

import argparse


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a model file, in any format that Fuseline reads")
    parser.add_argument(
        "inputs",
        metavar="INPUT",
        nargs="*",
        default=[],
        help="NAME=FILE.npy, NAME=VALUE, a FILE.npz of several inputs, or a FILE.npy for the next input",
    )
    parser.add_argument("--threads", metavar="N", type=count, help="threads to run on (default: every usable core)")
    parser.add_argument("--strict", action="store_true", help="refuse a model that needs any fallback")


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number above 0")
    return int(text)
