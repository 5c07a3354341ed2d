"""ONNX Runtime's own operators, of the domain com.microsoft. Its CPU provider defines what they mean."""
