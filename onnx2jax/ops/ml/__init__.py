"""The operators of `ai.onnx.ml`. Where its specification is vague, they follow ONNX Runtime."""
