"""What a value, an operator and a graph are. Importing it registers no operator.

The names that most other modules need are here.
"""

# ruff: noqa: F401
from onnx2jax.core.axes import along, normalise, normalise_all, spread
from onnx2jax.core.call import Call
from onnx2jax.core.context import Context, Settings, Subgraph
from onnx2jax.core.forwarding import forwards, lacks
from onnx2jax.core.graph import Graph, Node, derived, make_node
from onnx2jax.core.registry import INTERNAL, MICROSOFT, ML, Operator, alias, is_custom, op
from onnx2jax.core.spec import Spec
from onnx2jax.core.values import Array, Namespace, Value
from onnx2jax.core.windows import Ints, Window
