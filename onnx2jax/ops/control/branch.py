"""If."""

from onnx2jax.core import Array, Context, Subgraph, Value, flow, op
from onnx2jax.core.labels import RUNS_A_GRAPH
from onnx2jax.core.padded import PaddedTensor
from onnx2jax.core.values import NeedsHost, NeedsValue, PreferStatic, is_static, static
from onnx2jax.errors import Error
from onnx2jax.ops.control import common
from onnx2jax.ops.control.common import InvalidControlFlow, Irregular, carriable, layout_of, single_boolean


@op("If", axes=RUNS_A_GRAPH)
def if_(
    ctx: Context, condition: PreferStatic[Array], *, then_branch: Subgraph, else_branch: Subgraph
) -> list[Value]:
    chosen = single_boolean(condition)
    for name, branch in (("then_branch", then_branch), ("else_branch", else_branch)):
        if branch.output_count != len(ctx.outputs):
            raise InvalidControlFlow(
                f"it has {len(ctx.outputs)} outputs, but its {name} has {branch.output_count}"
            )
        if branch.input_count:
            raise InvalidControlFlow(f"its {name} must have no inputs, not {branch.input_count}")
    if is_static(condition) or ctx.on_host:
        return then_branch() if static(condition, "a branch needs the host").item() else else_branch()

    layouts, verdict = [], common.first_verdict(ctx)

    def traced_branch(branch: Subgraph, live: Array) -> tuple[list[Value], Array | None]:
        outputs, passed = common.with_verdict(ctx, verdict, lambda: branch(live=live))
        results = [_result(y) if ctx.wants(index) else None for index, y in enumerate(outputs)]
        layouts.append(layout_of(results))
        if layouts[0] != layouts[-1]:
            raise Irregular
        return results, passed

    try:
        results, verdict = flow.cond(
            chosen, lambda: traced_branch(then_branch, chosen), lambda: traced_branch(else_branch, ~chosen)
        )
    except Irregular:
        raise NeedsValue(condition, "its branches give different shapes") from None
    except (NeedsHost, NeedsValue) as need:
        raise NeedsValue(condition, f"in one of its branches, {need}") from None
    except InvalidControlFlow:
        raise
    except Error as error:
        raise NeedsValue(condition, f"one of its branches does not fit these inputs ({error})") from None
    common.require_verdict(ctx, verdict)
    return results


def _result(value: Value) -> Value:
    if isinstance(value, tuple):
        return tuple(map(_result, value))
    return value.cleared() if isinstance(value, PaddedTensor) else carriable([value])[0]
