"""The stored format: a saved step's inputs, outputs and metadata."""

import json
import os
from collections import Counter
from importlib.metadata import version

import jax
import numpy as np
import onnx
from onnx import helper

from onnx2jax.core import MICROSOFT, ML
from onnx2jax.core.values import Weights, is_tracer, is_wide
from onnx2jax.errors import InvalidInput, Unsupported, listed
from onnx2jax.files import saving
from onnx2jax.files.opsets import read_opsets
from onnx2jax.files.skeleton import Skeleton
from onnx2jax.pulse.plan import Plan
from onnx2jax.pulse.saving.step import VALID, trace_step
from onnx2jax.pulse.saving.writing import Names, Writer

FORMAT_VERSION = 1
_OLDEST_OPSET = 18  # the glue needs bitwise operators, and scatters that take a maximum
_NEWEST_OPSET = 28  # what ONNX Runtime 1.32 loads
_OLDEST_IR = 8  # that of opset 18; onnx gives 3 for an opset that is newer than itself
_STATE = "state."


def to_proto(plan: Plan, leaves: Weights) -> onnx.ModelProto:
    return saving.inline(_skeleton(plan, leaves))


def save(plan: Plan, leaves: Weights, path: str | os.PathLike[str]) -> None:
    saving.write(_skeleton(plan, leaves), path)


def _skeleton(plan: Plan, leaves: Weights) -> Skeleton:
    if plan.source.program.settings.precision == "float64":
        raise Unsupported(
            'a stream with precision="float64" cannot be saved: ONNX Runtime lacks float64 forms of many '
            "operators. Compile the model at the default precision, and pulsify and save that."
        )
    original = plan.source.program.loaded.skeleton.proto
    opsets = {ML: 1, MICROSOFT: 1} | read_opsets(original.opset_import)
    opsets[""] = min(max(opsets.get("", 0), _OLDEST_OPSET), _NEWEST_OPSET)
    _require_free_names(plan)
    # Under a caller's jit too, what is constant must be computed and not traced.
    with jax.core.eval_context():
        step = trace_step(plan, _weights(plan, leaves), opsets)
    inputs = step.inputs | {VALID: step.valid}
    # ONNX cannot tell an output from an input of the same name.
    outputs = {name: step.inputs.get(name, y) for name, y in step.outputs.items()}
    outputs |= {f"{name}.real": mask for name, mask in step.real.items()}
    state_names = Names(name.removeprefix("next_") for name in [*inputs, *outputs])
    for stem, old, new in step.state:
        name = state_names.fresh(_STATE + stem)
        inputs[name], outputs[f"next_{name}"] = old, new
    writer = Writer(opsets, Names([*inputs, *outputs]))
    graph = writer.main(f"{original.graph.name or 'model'} step", inputs, outputs)
    imports = [helper.make_opsetid(domain, opsets[domain]) for domain in sorted(writer.domains)]
    proto = helper.make_model(
        graph,
        opset_imports=imports,
        ir_version=max(helper.find_min_ir_version_for(imports, ignore_unknown=True), _OLDEST_IR),
        producer_name="onnx2jax",
        producer_version=version("onnx2jax"),
    )
    for field in ("doc_string", "domain", "model_version"):
        setattr(proto, field, getattr(original, field))
    proto.metadata_props.extend(entry for entry in original.metadata_props if entry.key != saving.STREAM_KEY)
    proto.metadata_props.add(key=saving.STREAM_KEY, value=json.dumps(_description(plan)))
    return Skeleton(proto, writer.arrays)


def _description(plan: Plan) -> dict[str, object]:
    def number(value: int | None) -> int | None:
        return None if value is None else int(value)

    return {
        "version": FORMAT_VERSION,
        "inputs": {name: {"axis": number(x.axis), "size": number(x.size)} for name, x in plan.inputs.items()},
        "outputs": {
            name: {"axis": number(y.axis), "size": number(y.size), "delay": int(y.delay)}
            for name, y in plan.outputs.items()
        },
        "flush_steps": int(plan.flush_steps),
    }


def _require_free_names(plan: Plan) -> None:
    masks = [f"{name}.real" for name, y in plan.outputs.items() if y.axis is not None]
    counts = Counter([*(plan.inputs | plan.outputs), VALID, *masks])
    taken = [name for name in counts if counts[name] > 1 or (name.startswith(_STATE) and name in plan.inputs)]
    if taken:
        raise Unsupported(
            f"the stream cannot be saved with a tensor named {listed(taken)}: a saved step has its own "
            f"{VALID!r}, '{_STATE}*' and '<output>.real'. Rename it in the model's file."
        )


def _weights(plan: Plan, leaves: Weights) -> dict[str, np.ndarray]:
    """The weights in ONNX's layout. Packing cannot be undone, so the leaves must still be what they gave."""
    program, contents = plan.source.program, plan.source.contents
    if any(map(is_tracer, jax.tree.leaves(leaves))):
        raise InvalidInput(
            "a stream cannot be saved inside jit, grad or vmap: its weights are abstract there"
        )
    weights = {name: np.asarray(x, program.stored.tensors[name].dtype) for name, x in contents.items()}
    with jax.enable_x64(any(is_wide(x.dtype) for x in jax.tree.leaves(plan.source.packed))):
        packed = program.lowered_for_streams.pack({name: contents[name] for name in program.param_names})
    given, made = jax.tree.leaves(leaves), jax.tree.leaves(packed)
    if len(given) != len(made) or not all(map(_is_same, given, made)):
        raise InvalidInput(
            "the stream's weights have changed since pulsify, or were traced then, and packed weights cannot "
            "be written as ONNX. Train or change the Model, and pulsify that outside any transformation."
        )
    return weights


def _is_same(a: object, b: object) -> bool:
    x, y = np.asarray(a), np.asarray(b)
    return a is b or (x.shape == y.shape and x.dtype == y.dtype and x.tobytes() == y.tobytes())
