import errno
import itertools
import os
import sys

import jax
import numpy as np
import onnx
import pytest

import onnx2jax
from onnx2jax.files import saving
from tests.networks import IMAGE, conv_net
from tests.support import assert_close, graph, normal, reference

X, W = normal(3, 4), normal(4, 512)


@pytest.fixture(params=["inline", "external"])
def storage(request, monkeypatch):
    if request.param == "external":
        monkeypatch.setattr(saving, "PROTOBUF_LIMIT", 1000)
    return request.param


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def wide():
    return graph("t = MatMul(x, w) y = Add(t, b)", x="float[3,4]", w=W, b=np.zeros(512, np.float32))


def times(model, factor):
    return jax.tree.map(lambda x: factor * x, model)


def files(path):
    return {child.name: child.read_bytes() for child in path.parent.iterdir()}


def test_an_untouched_model_comes_back_as_it_was():
    proto = conv_net()
    onnx.helper.set_model_props(proto, {"labels": "cat,dog"})
    proto.doc_string, proto.producer_name, proto.graph.node[0].doc_string = "a net", "an exporter", "first"
    assert onnx2jax.compile(proto).to_onnx() == proto


def test_a_cut_model_saves_the_whole_graph():
    proto = times(onnx2jax.compile(conv_net(), outputs="c"), 2).to_onnx()
    stored = {t.name: onnx.numpy_helper.to_array(t) for t in proto.graph.initializer}

    assert_close([stored["kernel"], stored["head"]], [normal(4, 2, 3, 3) / 2, normal(2, 4)])
    assert reference(proto, {"x": IMAGE})[0].shape == (2, 2)


def test_weights_go_back_into_constants_subgraphs_and_functions():
    function = """<domain: "local", opset_import: ["": 21]>
        Scale (a) => (b) { k = Constant<value = float[4] {1, 2, 3, 4}>() b = Mul(a, k) }"""
    body = """c = Constant<value_floats = [0.5, 1.5, 2.5, 3.5]>()
        s = local.Scale(x) t = local.Scale(s) u = Add(t, c)
        y = If(flag) <
            then_branch = g1 () => (float[3,4] r) <float[4] w = {5, 6, 7, 8}> { r = Mul(u, w) },
            else_branch = g2 () => (float[3,4] r) <float[4] w = {9, 8, 7, 6}> { r = Sub(u, w) }>"""
    model = onnx2jax.compile(graph(body, x="float[3,4]", flag="bool", functions=function))
    model = model.with_params({name: normal(4, seed=name) for name in model.params})

    assert len(model.params) == 4
    for flag in (True, False):
        assert_close([model(X, flag)], reference(model.to_onnx(), {"x": X, "flag": np.array(flag)}))


@pytest.mark.parametrize(("kind", "dtype"), [("float16", np.float16), ("double", np.float64)])
def test_weights_keep_their_type_and_bits(kind, dtype):
    proto = graph("y = MatMul(x, w)", x=f"{kind}[3,4]", w=normal(4, 2).astype(dtype) / dtype(3))
    assert onnx2jax.compile(proto).to_onnx() == proto


def test_onnx_runtime_runs_the_saved_file(path, storage):
    proto = wide()
    onnx.helper.set_model_props(proto, {"labels": "cat,dog"})
    times(onnx2jax.compile(proto), 2).save(str(path))

    assert len(files(path)) == (2 if storage == "external" else 1)
    assert_close(reference(path, {"x": X}), [2 * X @ W])
    assert onnx2jax.compile(path).metadata == {"labels": "cat,dog"}


def test_saving_over_the_source_keeps_the_loaded_model_whole(path, storage):
    onnx.save(wide(), path, save_as_external_data=True, location="model.onnx.data")
    model = onnx2jax.compile(path)
    times(model, 2).save(path)

    assert_close([model(X), *reference(path, {"x": X})], [X @ W, 2 * X @ W])
    assert "model.onnx.data" in files(path)  # not ours to delete: another model may use it


def test_repeated_saves_leave_no_stale_weights(path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(saving, "PROTOBUF_LIMIT", 1000)
        onnx2jax.compile(wide()).save(path)
        for factor in (1, 2, 3):
            times(onnx2jax.compile(path), factor).save(path)
            assert len(files(path)) == 2
    onnx2jax.compile(path).save(path)

    assert list(files(path)) == [path.name]
    assert_close(reference(path, {"x": X}), [6 * X @ W])


def test_a_renamed_model_keeps_its_weights(path, storage):
    model = onnx2jax.compile(wide())
    model.save(path)
    best = path.rename(path.with_name("best.onnx"))
    for factor in (2, 3):
        times(model, factor).save(path)
    assert_close(reference(best, {"x": X}), [X @ W])


def test_saving_onto_a_link_leaves_its_target_alone(path):
    blob = path.with_name("blob")
    onnx.save(wide(), blob)
    path.symlink_to(blob)
    times(onnx2jax.compile(path), 2).save(path)
    assert_close(reference(blob, {"x": X}) + reference(path, {"x": X}), [X @ W, 2 * X @ W])


@pytest.mark.parametrize("function", ["fsync", "replace"])
def test_a_failed_save_changes_no_file(path, storage, monkeypatch, function):
    onnx2jax.compile(wide()).save(path)
    before, model, real, calls = files(path), onnx2jax.compile(path), getattr(os, function), []

    def fails_on_the_last_file(*args):
        calls.append(args)
        if len(calls) == len(before):
            raise OSError("No space left on device")
        return real(*args)

    monkeypatch.setattr(os, function, fails_on_the_last_file)
    with pytest.raises(OSError, match="No space"):
        times(model, 2).save(path)
    assert files(path) == before


def test_an_interruption_at_any_line_leaves_the_old_model_or_the_new(path, storage):
    old = onnx2jax.compile(wide())
    new, factors = times(old, 2), set()

    def interrupting(stop):
        lines = itertools.count()

        def trace(frame, event, arg):
            if event == "line" and next(lines) == stop:
                raise KeyboardInterrupt
            return trace if frame.f_code.co_filename == saving.__file__ else None

        return trace

    for stop in itertools.count():
        old.save(path)
        previous = sys.gettrace()
        try:
            sys.settrace(interrupting(stop))
            new.save(path)
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(previous)
        saved = onnx.numpy_helper.to_array(onnx.load(path).graph.initializer[0])
        factors |= set((saved / W).flat)
    assert factors == {1, 2}


def test_saving_under_jit_is_refused(path):
    with pytest.raises(onnx2jax.InvalidInput, match="inside jit"):
        jax.jit(lambda m: m.save(path))(onnx2jax.compile(wide()))
    assert not files(path)


@pytest.mark.parametrize("number", [errno.EACCES, errno.ENOSPC])
def test_a_failed_save_names_the_callers_path(path, storage, monkeypatch, number):
    def refuse(source, target):
        raise OSError(number, os.strerror(number), source, None, target)

    monkeypatch.setattr(os, "replace", refuse)
    with pytest.raises(type(OSError(number, ""))) as failure:
        onnx2jax.compile(wide()).save(path)
    assert str(failure.value) == f"[Errno {number}] {os.strerror(number)}: {str(path)!r}"
    assert not files(path)


def test_a_name_may_be_as_long_as_the_file_system_allows(tmp_path):
    model, longest = onnx2jax.compile(wide()), tmp_path / ("m" * os.pathconf(tmp_path, "PC_NAME_MAX"))
    model.save(longest)
    with pytest.raises(OSError, match="too long") as failure:
        model.save(f"{longest}m")
    assert (failure.value.filename, list(files(longest))) == (f"{longest}m", [longest.name])
