import re
import sys
from functools import partial
from pathlib import Path

import huggingface_hub
import pytest

import onnx2jax
from tests.fake_hub import commit_of
from tests.files.test_external import make_external
from tests.files.test_reading import W, X, Y, good
from tests.support import assert_close

ADDRESS = "hf://owner/name/onnx/model.onnx"


def with_weights_at(location):
    model = good()
    make_external(model.graph.initializer[0], location)
    return model.SerializeToString()


FILES = {"onnx/model.onnx": with_weights_at("data/w"), "onnx/data/w": W.tobytes(), "onnx/other": b"unused"}


@pytest.mark.parametrize("form", [str, Path])
def test_only_what_the_model_names_is_fetched_and_from_its_commit(hub, form):
    hub.publish("owner/name", FILES)

    assert_close(onnx2jax.compile(form(ADDRESS))(X), Y)
    assert set(hub.asked) == {("main", "onnx/model.onnx"), (commit_of("main"), "onnx/data/w")}


@pytest.mark.parametrize(
    ("written", "revision"),
    [("v1", "v1"), ("refs/pr/3", "refs/pr/3"), ("team%2Fnext", "team/next"), (commit_of("v1"), "v1")],
)
def test_a_revision(hub, written, revision):
    hub.publish("owner/name", FILES)
    hub.publish("owner/name", FILES | {"onnx/data/w": (2 * W).tobytes()}, revision)

    assert_close(onnx2jax.compile(f"hf://owner/name@{written}/onnx/model.onnx")(X), 2 * Y)


def test_a_file_of_a_space(hub):
    hub.publish("spaces/owner/name", {"m.onnx": good().SerializeToString()})
    assert_close(onnx2jax.compile("hf://spaces/owner/name/m.onnx")(X), Y)


@pytest.mark.parametrize("location", ["../w", "a/../../../w", "/w", "..\\w"])
def test_weights_outside_the_models_folder_are_never_asked_for(hub, location):
    hub.publish("owner/name", {"onnx/model.onnx": with_weights_at(location), "w": W.tobytes()})

    with pytest.raises(onnx2jax.InvalidModel, match="outside"):
        onnx2jax.compile(ADDRESS)
    assert set(hub.asked) == {("main", "onnx/model.onnx")}


@pytest.mark.parametrize(
    ("address", "says"),
    [
        ("hf://owner/absent/m.onnx", "no repository 'owner/absent'.*private"),
        ("hf://owner/name@v9/m.onnx", "no branch, tag or commit 'v9'"),
        ("hf://owner/name/absent.onnx", "no file 'absent.onnx'"),
        ("hf://owner/name/m.onnx", "weights file 'w'.*has no file 'w'"),
        ("hf://owner/gated/m.onnx", "gated.*HF_TOKEN"),
        ("hf://owner/bad--name/m.onnx", "cannot download"),
    ],
)
def test_what_the_hub_refuses(hub, address, says):
    hub.publish("owner/name", {"m.onnx": with_weights_at("w")})
    hub.gated.add("owner/gated")

    with pytest.raises(onnx2jax.InvalidModel, match=says):
        onnx2jax.compile(address)


def test_offline_only_a_cached_model_works(hub, monkeypatch):
    hub.publish("owner/name", FILES)
    onnx2jax.compile(ADDRESS)
    offline = partial(huggingface_hub.hf_hub_download, local_files_only=True)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", offline)

    assert_close(onnx2jax.compile(ADDRESS)(X), Y)
    with pytest.raises(FileNotFoundError, match=r"not in the cache.*HF_HUB_OFFLINE"):
        onnx2jax.compile("hf://owner/name/onnx/other")


def test_without_the_client_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(onnx2jax.Unsupported, match=re.escape("onnx2jax[hub]")):
        onnx2jax.compile(ADDRESS)


@pytest.mark.parametrize(
    ("address", "says"),
    [
        ("hf://owner/name", "Name a file in it"),
        ("hf://owner/name@refs/pr/3/", "Name a file in it"),
        ("hf://", "not of the form"),
        ("hf://name", "not of the form"),
        ("hf://owner/name/../m.onnx", "not of the form"),
    ],
)
def test_a_bad_address_asks_nothing(hub, address, says):
    with pytest.raises(onnx2jax.InvalidInput, match=says):
        onnx2jax.compile(address)
    assert not hub.asked


@pytest.mark.parametrize(
    ("given", "cure"),
    [
        ("owner/name", "hf://owner/name/path/to/model.onnx"),
        ("owner/name-v1.0", "hf://owner/name-v1.0/path/to/model.onnx"),
        ("owner/name/onnx/model.onnx", ADDRESS),
        ("https://huggingface.co/owner/name", "hf://owner/name/path/to/model.onnx"),
        ("https://huggingface.co/owner/name/tree/main/onnx", "hf://owner/name/path/to/model.onnx"),
        ("huggingface.co/owner/name/blob/main/onnx/model.onnx", ADDRESS),
        ("https://hf.co/owner/name/resolve/v1/a%20b.onnx?download=true", "hf://owner/name@v1/a b.onnx"),
        ("models/m.onnx", None),
        ("here/name/m.onnx", None),
        ("/owner/name", None),
    ],
)
def test_a_bare_name_gets_the_address_as_its_cure(hub, given, cure, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "here").mkdir()

    with pytest.raises(FileNotFoundError) as raised:
        onnx2jax.compile(given)
    assert re.findall("'(hf://.*)'", str(raised.value)) == ([cure] if cure else [])
    assert not hub.asked
