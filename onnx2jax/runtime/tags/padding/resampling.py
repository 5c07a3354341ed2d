"""Rules for the operators that read an image at computed positions."""

from typing import Any

from onnx2jax.core import Call, Value, normalise_all
from onnx2jax.core.dtypes import is_float
from onnx2jax.core.labels import Axes, Labels
from onnx2jax.core.padded import sized
from onnx2jax.core.sizes import (
    Dim,
    assumed,
    equal,
    greatest,
    is_hosted,
    limits_of,
    padded_size,
    same,
    surely,
    varies,
)
from onnx2jax.core.tagged import Permuted, as_stored, permuted, untagged
from onnx2jax.core.values import traced
from onnx2jax.ops.nn.normalisation import widened
from onnx2jax.ops.vision import regions, resize
from onnx2jax.ops.vision.sampling import affine_grid, grid_sample
from onnx2jax.runtime.tags.padding import base, layers
from onnx2jax.runtime.tags.padding.base import (
    NoRule,
    given_sizes,
    harmless,
    knowing,
    listed_sizes,
    require_fixed,
    rule,
    run_padded,
)
from onnx2jax.runtime.tags.padding.measures import in_floats


@rule(resize.resize, resize.upsample)
def _resize(call: Call) -> list[Value]:
    x, sampling = call.args[0], resize.sampling_of(call)
    axes = normalise_all(call.get("axes") or range(x.ndim), x.ndim)
    scales = [] if call.given("scales") is None else listed_sizes(call, "scales")
    sizes = [] if call.given("sizes") is None else given_sizes(call, "sizes")
    is_stretched = call.get("keep_aspect_ratio_policy") in (None, "stretch") or not sizes
    if not is_stretched or bool(scales) == bool(sizes) or len(scales or sizes) != len(axes):
        raise NoRule
    lengths = [x.shape[axis] for axis in axes]
    _refuse_empty(*lengths)
    if scales:
        if not all(limits_of(scale)[0] > 0 for scale in scales):
            raise NoRule
        targets = [(_scaled(length, scale), scale) for length, scale in zip(lengths, scales, strict=True)]
    else:
        for length, size in zip(lengths, sizes, strict=True):
            call.ctx.require(
                same(size, length) or (length > 0) + equal(size, 0), "it cannot extend an empty axis"
            )
        targets = [(size, _ratio(size, length)) for length, size in zip(lengths, sizes, strict=True)]
    if sampling.coordinates == "tf_crop_and_resize":
        raise NoRule
    if sampling.antialias:  # the scale decides how many inputs an output blends
        require_fixed(*(scale for _, scale in targets))
    array = harmless(call, x)
    stored, places = as_stored(array if isinstance(array, Permuted) else traced(untagged(array)))
    wide = widened(stored) if is_float(x.dtype) else stored
    y = resize.resample(wide, [places[axis] for axis in axes], lengths, targets, None, sampling)
    shape = dict(enumerate(x.shape)) | {axis: size for axis, (size, _) in zip(axes, targets, strict=True)}
    return [sized(permuted(y.astype(stored.dtype), places), list(shape.values()))]


def _refuse_empty(*lengths: Dim) -> None:
    """An image with no pixels is left to an exact program."""
    for length in filter(varies, lengths):
        if is_hosted(length) and not assumed(length > 0):
            raise NoRule(length)


def _scaled(length: Dim, scale: Any) -> Dim:
    if not varies(scale) and scale % 1 == 0 and surely(length * int(scale) <= 2**24):
        return length * int(scale)
    return in_floats("trunc", in_floats("multiply", length, scale))


def _ratio(size: Dim, length: Dim) -> Any:
    """Mostly a whole number, which makes the work of the nearest item a plain repetition."""
    factor = padded_size(size) // max(padded_size(length), 1)
    if same(size, length) or same(size, length * factor):
        return 1.0 if same(size, length) else float(factor)
    return in_floats("divide", size, greatest(length, 1))


@rule(grid_sample)
def _grid_sample(call: Call) -> list[Value]:
    _refuse_empty(*call.args[0].shape[2:])
    spatial = range(call.rank("x") - 2)
    image, points = [f"size {axis}" for axis in spatial], [f"point {axis}" for axis in spatial]
    inputs = [["batch", "channel", *image], ["batch", *points]]
    return layers.run_labelled(call, Axes(inputs, [["batch", "channel", *points]], strict=["batch"]))


@rule(affine_grid)
def _affine_grid(call: Call) -> list[Value]:
    theta, size = call.args[0], given_sizes(call, "size")
    if len(size) < 3 or theta.ndim != 3:
        raise NoRule
    batch, _, *counts = size
    require_fixed(*theta.shape[1:])
    theta = harmless(call, base.matched(call, theta, [batch, *theta.shape[1:]]))
    call = knowing(call, {f"size {axis}": count for axis, count in enumerate(counts)})
    (grid,) = run_padded(call, theta, size=list(map(padded_size, size)))
    return [sized(grid, [batch, *counts, len(counts)])]


@rule(*regions.ROI_ALIGN, regions.crop_and_resize)
def _regions(call: Call) -> list[Value]:
    _refuse_empty(*call.args[0].shape[2:])
    inputs: list[Labels] = [[None, "channel", "height", "width"], ["region"], ["region"]]
    return layers.run_labelled(call, Axes(inputs, [["region", "channel"]], strict=["region"]))
