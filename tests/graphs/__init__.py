"""Seeded random graphs, held against ONNX Runtime in every way that a model can be called.

| Module | Job |
|---|---|
| `case` | A graph with its weights and inputs |
| `builder`, `patterns/`, `drawing` | From a seed to a case |
| `oracle`, `slopes` | The right values and derivatives, and how far rounding can move them |
| `trials` | The ways to call a model |
| `hunt` | The long mode: `python -m tests.graphs.hunt FIRST COUNT` |

To add a pattern, write a function under `patterns/` and mark it with `@pattern`.
"""
