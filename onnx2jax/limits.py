"""What a model may ask of the host. Each limit is far above what real models need."""

from onnx2jax.errors import Unsupported

SUBGRAPH_DEPTH = 24
FUNCTION_DEPTH = 32
EXPANDED_NODES = 500_000
EXPANDED_BYTES = 2**28
GRADIENT_ORDER = 8
DIFFERENTIATED_NODES = 100_000
UNROLLED_TRIPS = 1024
NESTED_TRACES = 2048
SPLIT_PARTS = 2**17
FOLDED_ELEMENTS = 2**26
FOLDED_GROWTH = 256
FOLDED_BYTES = 2**30
TENSOR_ELEMENTS = 2**36
GENERATED_ELEMENTS = 2**28


def enforce(amount: int, limit: int, what: str) -> None:
    if amount > limit:
        raise Unsupported(f"past the limit on {what}: {amount:,} is more than {limit:,}")
