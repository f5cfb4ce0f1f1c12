"""Operators that look numbers up in a table. Strings are numbered first: see `numbering.py`."""

from __future__ import annotations

from typing import Any

import numpy as np

from fuseline import trace as t
from fuseline.errors import OperandError, UnsupportedError
from fuseline.ir import dims
from fuseline.ir.types import FLOAT32, FLOATS, INT64
from fuseline.ops.composites.selection import search_sorted
from fuseline.ops.ml.define import Floats, Transform, ml, table
from fuseline.ops.onnx.define import Ints, pick
from fuseline.ops.strings.labels import read_mapping
from fuseline.prims.define import Array
from fuseline.trace import Tensor

_MOST_COMPARED = 8  # Fewer keys than this are each compared, which fuses into one pass with no gather.


def look_up(x: Tensor, keys: Array, values: Array, default: Any) -> Tensor:
    """The value of the first key that equals each element."""
    keys, places = np.unique(keys, return_index=True)
    values, result = values[places], t.full(x.shape, default, values.dtype)
    if len(keys) <= _MOST_COMPARED:
        for key, value in zip(keys, values, strict=True):
            result = t.where(t.equal(x, t.constant(key)), t.constant(value), result)
        return result
    place = t.minimum(search_sorted(t.constant(keys), x), len(keys) - 1)
    return t.where(t.equal(t.gather(t.constant(keys), [place]), x), t.gather(t.constant(values), [place]), result)


@ml("LabelEncoder")
def label_encoder(*, opset: int = 4, **attrs: Any) -> Transform:
    if "classes_strings" in attrs:
        raise UnsupportedError("strings are looked up on the host")
    keys, values, default, matches_nan = read_mapping(opset=opset, **attrs)

    def encode(x: Tensor) -> Tensor:
        if keys.dtype.hasobject or values.dtype.hasobject:
            raise UnsupportedError("strings are looked up on the host")
        if x.dtype != keys.dtype:
            raise OperandError(f"its keys are {keys.dtype}, but its input is {x.dtype}")
        is_nan = keys != keys
        found = look_up(x, keys[~is_nan], values[~is_nan], default)
        return t.where(t.is_nan(x), t.constant(values[is_nan][0]), found) if matches_nan and is_nan.any() else found

    return encode


@ml("OneHotEncoder")
def one_hot_encoder(*, cats_int64s: Ints = (), zeros: int = 1) -> Transform:
    categories = np.asarray(cats_int64s, INT64)
    if not categories.size:
        raise OperandError("it has no categories")
    is_last = np.zeros(len(categories), bool)  # A category that is listed twice has its last place.
    is_last[len(categories) - 1 - np.unique(categories[::-1], return_index=True)[1]] = True

    def encode(x: Tensor) -> Tensor:
        is_hot = t.equal(t.cast(x, INT64)[..., None], t.constant(categories))
        is_hot = is_hot if is_last.all() else is_hot & t.constant(is_last)
        is_hot = is_hot & (abs(x) < 2.0**63)[..., None] if x.dtype in FLOATS else is_hot
        if not zeros:
            t.require_all(t.reduce(is_hot, "max", [-1]), "its input holds an unknown category, and zeros is 0")
        return t.cast(is_hot, FLOAT32)

    return encode


class _Ngrams:
    """A pool of n-grams as a trie. A key is a prefix's number times the vocabulary's size, plus a token's."""

    def __init__(self, pool: Array, starts: Ints, most: int, longest: int) -> None:
        self.vocabulary, tokens = np.unique(pool, return_inverse=True)
        ends = [*starts[1:], len(pool)]
        counts = [(end - start) / size for size, (start, end) in enumerate(zip(starts, ends, strict=True), 1)]
        if min(*starts, *counts) < 0 or any(count % 1 for count in counts) or sum(counts) > most:
            raise OperandError("ngram_counts does not cut the pool into whole n-grams, each with an index")
        grams = [tokens[starts[place] : ends[place]].reshape(-1, place + 1) for place in range(longest)]
        numbers = np.split(np.arange(most), np.cumsum(counts).astype(INT64))
        prefixes = [np.zeros(len(each), INT64) for each in grams]
        self.levels: list[tuple[Array, Array]] = []  # The keys, and the place in the pool of each whole n-gram.
        for depth in range(longest):
            keys = [prefixes[size] * len(self.vocabulary) + grams[size][:, depth] for size in range(depth, longest)]
            level = np.unique(np.concatenate(keys))
            prefixes[depth:] = [np.searchsorted(level, each) for each in keys]
            counted = np.full(len(level), -1)
            counted[prefixes[depth]] = numbers[depth]
            self.levels.append((level, counted))

    def find(self, rows: Tensor, shortest: int, most_skipped: int) -> Tensor:
        """For each length, spacing and start in a row, the place in the pool of that n-gram, or else -1."""
        (count, length), found = rows.shape, []
        tokens = t.concat([_place_in(self.vocabulary, rows), t.full([count, 1], -1, INT64)], 1)
        spacings, prefix = t.iota(dims.minimum(most_skipped + 1, length))[:, None] + 1, t.constant(0)
        for depth, (keys, places) in enumerate(self.levels):
            later = t.minimum(t.iota(length) + depth * spacings, length)
            token = t.gather(tokens, [later], 1) if depth else tokens[:, None, :length]
            prefix = _place_in(keys, t.where(token < 0, -1, prefix * len(self.vocabulary) + token))
            if depth + 1 >= shortest:
                whole = t.gather(t.constant(np.append(places, -1)), [prefix])
                found.append(t.reshape(whole, [count, dims.product(whole.shape[1:])]))
        return t.concat(found, 1)


def _place_in(keys: Array, x: Tensor) -> Tensor:
    """The place of each element among distinct, sorted keys, or else -1."""
    if len(keys) and keys[0] == 0 and keys[-1] == len(keys) - 1:
        return t.where((x >= 0) & (x < len(keys)), x, -1)
    return look_up(x, keys, np.arange(len(keys)), -1)


@ml("onnx::TfIdfVectorizer")
def tf_idf_vectorizer(
    *,
    mode: str,
    min_gram_length: int,
    max_gram_length: int,
    max_skip_count: int,
    ngram_counts: Ints,
    ngram_indexes: Ints,
    pool_int64s: Ints = (),
    weights: Floats = (),
) -> Transform:
    combine = pick("mode", mode, {"TF": "add", "IDF": "replace", "TFIDF": "add"})
    columns = np.asarray(ngram_indexes, INT64)
    if not 0 < min_gram_length <= max_gram_length <= len(ngram_counts) or max_skip_count < 0:
        raise OperandError("its n-grams' lengths or its max_skip_count are out of range")
    if not columns.size or columns.min() < 0:
        raise OperandError("ngram_indexes is empty, or holds a negative index")
    ngrams = _Ngrams(np.asarray(pool_int64s, INT64), ngram_counts, len(columns), max_gram_length)
    width = int(columns.max()) + 1
    scales = table("weights", weights if len(weights) and mode != "TF" else np.ones(len(columns)), len(columns))

    def count(x: Tensor) -> Tensor:
        if x.rank > 2:
            raise OperandError(f"its input must have rank 1 or 2, not {x.rank}")
        rows = t.cast(x if x.rank == 2 else t.reshape(x, [1, x.size]), INT64)
        found = ngrams.find(rows, min_gram_length, max_skip_count)
        # Where nothing is found, -1 picks a spare column.
        places = [t.positions(found.shape, 0), t.gather(t.constant(np.append(columns, width)), [found])]
        nothing = t.full([rows.shape[0], width + 1], 0, FLOAT32)
        counts = t.scatter(nothing, places, t.gather(t.constant(scales), [found]), 0, combine)[:, :width]
        return counts if x.rank == 2 else counts[0]

    return count
