"""What a model may ask of the host. Each limit is far above what real models need."""

from onnx2jax.errors import Unsupported

SUBGRAPH_DEPTH = 24
FUNCTION_DEPTH = 32
EXPANDED_NODES = 500_000
UNROLLED_TRIPS = 1024
FOLDED_ELEMENTS = 2**26
TENSOR_ELEMENTS = 2**36
GENERATED_ELEMENTS = 2**28


def enforce(amount: int, limit: int, what: str) -> None:
    if amount > limit:
        raise Unsupported(f"past the limit on {what}: {amount:,} is more than {limit:,}")
