"""Rewrites and marks that keep ONNX's meaning."""
