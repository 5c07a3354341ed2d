"""Puts back together an operator that an exporter spelled out, where the whole is more accurate."""

from onnx2jax.core.graph import Graph, Node, make_node


def restore_log_sum_exp(graph: Graph) -> Graph:
    """The Log(ReduceSum(Exp(x - ReduceMax(x)))) of a log-softmax, which rounds a confident score to 0."""

    def producer(node: Node | None, index: int, kind: str) -> Node | None:
        source = graph.producers.get(node.inputs[index]) if node else None
        return source if source and source.kind == kind else None

    def restore(log: Node) -> Node:
        total = producer(log, 0, "ReduceSum") if log.kind == "Log" else None
        shift = producer(producer(total, 0, "Exp"), 0, "Sub")
        peak = producer(shift, 1, "ReduceMax")
        if not (total and shift and peak and peak.inputs[0] == shift.inputs[0]):
            return log
        inputs = (shift.outputs[0], *total.inputs[1:])
        return make_node("ReduceLogSumExp", inputs, *log.outputs, name=log.name, **total.attributes)

    return graph.map_nodes(restore)
