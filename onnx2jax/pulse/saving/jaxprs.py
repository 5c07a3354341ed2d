"""Translates a jaxpr into nodes: the walk, calls and control flow. Other primitives have rules."""

import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

from onnx2jax.core.registry import BY_FUNCTION
from onnx2jax.errors import Unsupported
from onnx2jax.kernels.native.primitive import native_p, portable_result
from onnx2jax.ops.control.branch import if_
from onnx2jax.ops.control.loop import loop
from onnx2jax.ops.math import arithmetic
from onnx2jax.ops.math.cast import cast
from onnx2jax.ops.tensor.indexing import gather
from onnx2jax.pulse.saving.glue import Glue, content_of
from onnx2jax.pulse.saving.marking import node_p
from onnx2jax.pulse.saving.nodes import Edge, InnerGraph, Type, placeholder

Rule = Callable[..., Edge | Sequence[Edge] | None]
Own = TypeVar("Own", bound=Callable[..., object])

RULES: dict[str, Rule] = {}
"""By the primitive's name, since the two supported JAX versions export different ones."""

_CALLS = {
    **dict.fromkeys(["jit", "remat2", "checkpoint"], "jaxpr"),
    **dict.fromkeys(["closed_call", "custom_jvp_call", "custom_vjp_call"], "call_jaxpr"),
    "custom_vmap_call": "call",
}


def rule(*names: str) -> Callable[[Rule], Rule]:
    """Registers `(translator, equation, *inputs) -> outputs`. It gives None for a use that it lacks."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def expressed(*names: str) -> Callable[[Own], Own]:
    """Registers `(equation, *arrays) -> arrays`, which computes a primitive from simpler ones."""

    def register(function: Own) -> Own:
        rule(*names)(lambda g, eqn, *inputs: g.traced(functools.partial(function, eqn), *inputs))
        return function

    return register


def type_of(variable: object) -> Type:
    aval = getattr(variable, "aval", variable)
    return tuple(getattr(aval, "shape", ())), getattr(aval, "dtype", np.dtype(bool))


def _is_key(variable: object) -> bool:
    return jnp.issubdtype(type_of(variable)[1], jax.dtypes.prng_key)


class Translator(Glue):
    """A random key is held as its constant bits."""

    def traced(self, function: Callable[..., object], *inputs: Edge) -> list[Edge]:
        types = (jax.ShapeDtypeStruct(x.shape, x.dtype) for x in inputs)
        return self.run(jax.make_jaxpr(function)(*types), inputs)

    def run(self, closed: ClosedJaxpr | Jaxpr, inputs: Sequence[Edge]) -> list[Edge]:
        jaxpr = closed if isinstance(closed, Jaxpr) else closed.jaxpr
        constants = map(self._hosted, getattr(closed, "consts", ()))
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))

        def read(x: Var | Literal) -> Edge:
            return self.constant(x.val, type_of(x)[1]) if isinstance(x, Literal) else values[x]

        for eqn in _needed(jaxpr):
            values.update(zip(eqn.outvars, self._equation(eqn, list(map(read, eqn.invars))), strict=True))
        return list(map(read, jaxpr.outvars))

    def _hosted(self, x: jax.Array) -> Edge:
        return self.constant(jax.random.key_data(x) if _is_key(x) else x)

    def _equation(self, eqn: JaxprEqn, inputs: Sequence[Edge]) -> Sequence[Edge]:
        types, name = list(map(type_of, eqn.outvars)), eqn.primitive.name
        if not eqn.effects and all(0 in shape for shape, _ in types):
            return [self.constant(np.zeros(*own)) for own in types]
        variables = [*eqn.invars, *eqn.outvars]
        is_complex = any(jnp.issubdtype(type_of(x)[1], np.complexfloating) for x in variables)
        is_plain = not is_complex and not any(map(_is_key, variables))
        translate = RULES.get(name) if is_plain or name in (*_CALLS, "cond", "while", "scan") else None
        if translate and (outputs := translate(self, eqn, *inputs)) is not None:
            return [outputs] if isinstance(outputs, Edge) else outputs
        # With no rule, JAX computes what is constant, such as the draws of a random operator.
        contents = list(map(content_of, inputs))
        if eqn.effects or any(x is None for x in contents):
            where = str(eqn.source_info.name_stack)
            raise Unsupported(
                f"the stream cannot be saved: {f'node {where!r}' if where else 'its step'} uses JAX's {name}"
                f"{' on complex numbers' * is_complex} in a way that has no ONNX form here. "
                "Write that part with other operators, or cut it off with compile(..., inputs=, outputs=)."
            )
        pairs = zip(eqn.invars, map(jnp.asarray, contents), strict=True)
        operands = [jax.random.wrap_key_data(x) if _is_key(variable) else x for variable, x in pairs]
        results = eqn.primitive.bind(*operands, **eqn.params)
        return list(map(self._hosted, results if eqn.primitive.multiple_results else [results]))

    def choose(self, condition: Edge, then: Sequence[Edge], otherwise: Sequence[Edge]) -> list[Edge]:
        """One If. What only one side needs is computed inside it."""
        pairs = [(a, b) for a, b in dict.fromkeys(zip(then, otherwise, strict=True)) if a is not b]
        if not pairs:
            return list(then)
        sides = (InnerGraph((), side) for side in zip(*pairs, strict=True))
        branches = dict(zip(("then_branch", "else_branch"), sides, strict=True))
        results = self.node(BY_FUNCTION[if_], [condition], branches, [(y.shape, y.dtype) for y, _ in pairs])
        chosen = dict(zip(pairs, results, strict=True))
        return [chosen.get(pair, pair[0]) for pair in zip(then, otherwise, strict=True)]

    def repeat(
        self,
        trips: int | None,
        going: Edge,
        state: Sequence[Edge],
        step: Callable[[Edge, list[Edge]], list[Edge]],
    ) -> list[Edge]:
        """One Loop. `step(counter, state)` gives the condition, the state, and the rows to stack."""
        counter, carried = placeholder((), np.int64), [placeholder(x.shape, x.dtype) for x in state]
        results = step(counter, carried)
        body = InnerGraph([counter, placeholder((), bool), *carried], results)
        types = [(x.shape, x.dtype) for x in state]
        types += [((trips or 0, *y.shape), y.dtype) for y in results[1 + len(state) :]]
        count = None if trips is None else self.constant(trips, np.int64)
        return self.node(BY_FUNCTION[loop], [count, going, *state], {"body": body}, types)


def _needed(jaxpr: Jaxpr) -> list[JaxprEqn]:
    live, needed = {x for x in jaxpr.outvars if not isinstance(x, Literal)}, []
    for eqn in reversed(jaxpr.eqns):
        if eqn.effects or not live.isdisjoint(eqn.outvars):
            live.update(x for x in eqn.invars if not isinstance(x, Literal))
            needed.append(eqn)
    return needed[::-1]


@rule(node_p.name)
def _node(g: Translator, eqn: JaxprEqn, *operands: Edge) -> list[Edge]:
    node = eqn.params["node"]
    placed = dict(zip(node.places, operands, strict=True))
    inputs = [placed.get(i) if x is None else g.constant(x) for i, x in enumerate(node.inputs)]
    (x, *others), dtype = [x for x in inputs if x is not None] or [g.constant(0)], node.types[0][1]
    if node.op.function is gather:
        return [g.gather(x, others[0], node.attributes.get("axis", 0) % x.ndim)]
    if node.op.function is cast and dtype.isbuiltin == 1:
        return [g.cast(x, dtype)]
    return g.node(node.op, inputs, node.attributes, node.types, node.names)


@expressed(native_p.name)
def _portable_form(eqn: JaxprEqn, *operands: jax.Array) -> object:
    return portable_result(*operands, **eqn.params)


@rule(*_CALLS)
def _call(g: Translator, eqn: JaxprEqn, *inputs: Edge) -> list[Edge]:
    for function in (jnp.remainder, jnp.floor_divide):
        # JAX spells each in about eight primitives, and lengths are full of them.
        is_named = eqn.params.get("name") == function.__name__ and len(inputs) == 2
        if is_named and inputs[0].dtype.kind == "i" and _is_division(eqn, function, *inputs):
            x, divisor = inputs[0], g.cast(inputs[1], inputs[0].dtype)
            rest = g.each(arithmetic.mod, x, divisor)
            whole = g.each(arithmetic.div, g.each(arithmetic.subtract, x, rest), divisor)
            return [rest if function is jnp.remainder else whole]
    return g.run(eqn.params[_CALLS[eqn.primitive.name]], inputs)


def _is_division(eqn: JaxprEqn, function: Callable[..., object], x: Edge, divisor: Edge) -> bool:
    """Whether a call is JAX's own function, and not one of the same name; and by positive integers."""
    if divisor.content is None or np.any(divisor.content <= 0) or type_of(eqn.outvars[0])[1] != x.dtype:
        return False
    own = jax.make_jaxpr(function)(*(v.aval for v in eqn.invars)).eqns[-1].params.get("jaxpr")
    return own is eqn.params["jaxpr"] or str(own) == str(eqn.params["jaxpr"])


@rule("platform_index")
def _default_platform(g: Translator, eqn: JaxprEqn) -> Edge | None:
    platforms = eqn.params["platforms"]
    return g.constant(platforms.index(None), np.int32) if None in platforms else None


@rule("cond")
def _cond(g: Translator, eqn: JaxprEqn, index: Edge, *inputs: Edge) -> list[Edge]:
    branches = eqn.params["branches"]
    if index.content is not None:
        return g.run(branches[int(index.content)], inputs)
    results = g.run(branches[0], inputs)
    for number, branch in enumerate(branches[1:], 1):
        is_chosen = g.each(arithmetic.equal, index, g.constant(number, index.dtype), gives=bool)
        results = g.choose(
            g.cast(index, bool) if len(branches) == 2 else is_chosen, g.run(branch, inputs), results
        )
    return results


@rule("while")
def _while(g: Translator, eqn: JaxprEqn, *inputs: Edge) -> list[Edge]:
    first = eqn.params["cond_nconsts"]
    second = first + eqn.params["body_nconsts"]

    def goes_on(state: Sequence[Edge]) -> Edge:
        return g.run(eqn.params["cond_jaxpr"], [*inputs[:first], *state])[0]

    def step(_: Edge, state: list[Edge]) -> list[Edge]:
        state = g.run(eqn.params["body_jaxpr"], [*inputs[first:second], *state])
        return [goes_on(state), *state]

    return g.repeat(None, goes_on(inputs[second:]), inputs[second:], step)


@rule("scan")
def _scan(g: Translator, eqn: JaxprEqn, *inputs: Edge) -> list[Edge]:
    params, yes = eqn.params, g.constant(True)
    if "ft_in" in params:  # JAX 0.12
        first, count, _ = map(len, params["ft_in"].unpack())
    else:
        first, count = params["num_consts"], params["num_carry"]
    trips, state = params["length"], inputs[first : first + count]

    def ordered(x: Edge) -> Edge:
        return g.slice_along(x, 0, range(trips)[::-1]) if params["reverse"] else x

    def step(counter: Edge, old: list[Edge]) -> list[Edge]:
        rows = (g.gather(ordered(x), counter, 0) for x in inputs[first + count :])
        return [yes, *g.run(params["jaxpr"], [*inputs[:first], *old, *rows])]

    if not trips:
        return [*state, *(g.constant(np.zeros(*type_of(y))) for y in eqn.outvars[count:])]
    if trips == 1:
        results = step(g.constant(0, np.int64), list(state))[1:]
        return [g.reshape(y, type_of(own)[0]) for y, own in zip(results, eqn.outvars, strict=True)]
    results = g.repeat(trips, yes, state, step)
    return [*results[:count], *map(ordered, results[count:])]
