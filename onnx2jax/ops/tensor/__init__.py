"""Operators that rearrange or pick the items of tensors and sequences."""
