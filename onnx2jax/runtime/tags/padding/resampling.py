"""The rule for Resize and Upsample."""

from typing import Any

from onnx2jax.core import Call, normalise_all
from onnx2jax.core.dtypes import is_float
from onnx2jax.core.padded import sized, with_padding
from onnx2jax.core.sizes import (
    Dim,
    assumed,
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
from onnx2jax.ops.vision import resize
from onnx2jax.runtime.tags.padding.base import NoRule, harmless, listed_sizes, require_fixed, rule
from onnx2jax.runtime.tags.padding.measures import in_floats


@rule(resize.resize, resize.upsample)
def _resize(call: Call) -> list[Any]:
    x, sampling = call.args[0], resize.sampling_of(call)
    axes = normalise_all(call.get("axes") or range(x.ndim), x.ndim)
    scales, sizes = (
        [] if call.given(name) is None else listed_sizes(call, name) for name in ("scales", "sizes")
    )
    is_stretched = call.get("keep_aspect_ratio_policy") in (None, "stretch") or not sizes
    if not is_stretched or bool(scales) == bool(sizes) or len(scales or sizes) != len(axes):
        raise NoRule
    lengths = [x.shape[axis] for axis in axes]
    for length in filter(varies, lengths):
        if is_hosted(length) and not assumed(length > 0):
            raise NoRule(length)
    if scales:
        if not all(limits_of(scale)[0] > 0 for scale in scales):
            raise NoRule
        targets = [(_scaled(length, scale), scale) for length, scale in zip(lengths, scales, strict=True)]
    else:
        targets = [(size, _ratio(size, length)) for length, size in zip(lengths, sizes, strict=True)]
    if sampling.coordinates == "tf_crop_and_resize":
        raise NoRule
    if sampling.antialias:  # the scale decides how many inputs an output blends
        require_fixed(*(scale for _, scale in targets))
    stored, places = as_stored(
        harmless(call, x) if isinstance(with_padding(x), Permuted) else traced(untagged(harmless(call, x)))
    )
    wide = widened(stored) if is_float(x.dtype) else stored
    y = resize.resample(wide, [places[axis] for axis in axes], lengths, targets, None, sampling).astype(
        stored.dtype
    )
    shape = dict(enumerate(x.shape)) | {axis: size for axis, (size, _) in zip(axes, targets, strict=True)}
    return [sized(permuted(y, places), list(shape.values()))]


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
