"""Grouped-query attention, against attention with each head repeated."""

import pytest
import torch
import torch.nn.functional as F

import fuseline


@pytest.mark.parametrize(("key_heads", "value_heads", "mask_heads"), [(2, 2, 6), (1, 1, 1), (2, 3, 6)])
def test_queries_share_heads(key_heads, value_heads, mask_heads):
    def attend(query, key, value, mask):
        return F.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True)

    operands = tuple(torch.randn(2, 5, heads, 8).transpose(1, 2) for heads in (6, key_heads, value_heads))
    operands += (torch.randn(2, mask_heads, 5, 5),)
    expected = attend(operands[0], *(x.repeat_interleave(6 // x.shape[1], 1) for x in operands[1:3]), operands[3])
    torch.testing.assert_close(fuseline.compile(attend, operands, strict=True)(*operands), expected)
