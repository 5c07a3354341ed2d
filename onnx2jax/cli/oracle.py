"""ONNX Runtime, which `verify` and `bench` compare with. It never computes a result for the user."""

import importlib.util
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from onnx2jax.core.values import TEXT
from onnx2jax.errors import Error
from onnx2jax.files.external import ExternalData
from onnx2jax.files.skeleton import tensors_in
from onnx2jax.files.upgrading import upgrade

INSTALL = "ONNX Runtime is not installed: pip install 'onnx2jax[verify]'"
REWRITTEN = (
    "ONNX Runtime cannot load this file of an opset below 7, so it ran the model as onnx2jax rewrites it "
    "for opset 7."
)


class OracleFailed(Error):
    """ONNX Runtime refuses the model or its inputs."""


def is_installed() -> bool:
    return importlib.util.find_spec("onnxruntime") is not None


class Oracle:
    """The model on the CPU. `exposed` names inner tensors that become outputs too.

    With a folder to `profile_in`, it records the time of each node. ONNX Runtime lacks most operators of
    opsets below 7. If it refuses such a file it gets our rewriting, and `runs_rewritten` is true.
    """

    def __init__(
        self, path: Path, *, optimise: bool, exposed: Sequence[str] = (), profile_in: Path | None = None
    ) -> None:
        import onnxruntime as ort

        options = ort.SessionOptions()
        options.log_severity_level = 4
        if not optimise:  # its rewrites can change results, those of quantised models above all
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        if profile_in:
            options.enable_profiling, options.profile_file_prefix = True, str(profile_in / "profile")
            options.optimized_model_filepath = str(profile_in / "optimised.onnx")
            # Without this a graph of over 2 GB cannot be written.
            options.add_session_config_entry(
                "session.optimized_model_external_initializers_file_name", "weights"
            )

        def start(proto: onnx.ModelProto | None) -> ort.InferenceSession:
            source: str | bytes = str(path)
            if proto is not None:
                _name_nodes(proto.graph)
                present = {value.name for value in proto.graph.output}
                proto.graph.output.extend(onnx.ValueInfoProto(name=n) for n in exposed if n not in present)
                options.add_session_config_entry(
                    "session.model_external_initializers_file_folder_path", _follow_links(proto, path)
                )
                source = proto.SerializeToString()
            try:
                return ort.InferenceSession(source, options, providers=["CPUExecutionProvider"])
            except Exception as error:  # its errors share no base class
                raise _failed("load the model", error) from None

        self.runs_rewritten = False
        try:
            self._session = start(_parsed(path) if exposed or profile_in else None)
        except OracleFailed:
            if not upgrade(proto := _parsed(path)):
                raise
            self._session, self.runs_rewritten = start(proto), True

    def run(self, feeds: Mapping[str, object], outputs: Sequence[str]) -> dict[str, object]:
        """`feeds` are in the form that `for_oracle` gives."""
        try:
            return dict(zip(outputs, self._session.run(outputs, feeds), strict=True))
        except Exception as error:
            raise _failed("run the model on these inputs", error) from None

    def end_profile(self) -> tuple[onnx.GraphProto, Path]:
        """The graph that it ran, and the file of the times."""
        optimised = Path(self._session.get_session_options().optimized_model_filepath)
        return onnx.ModelProto.FromString(optimised.read_bytes()).graph, Path(self._session.end_profiling())


def nodes_in(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    """Every node, each after the nodes of its subgraphs."""
    for node in graph.node:
        for attribute in node.attribute:
            yield from nodes_in(attribute.g)
        yield node


def _parsed(path: Path) -> onnx.ModelProto:
    return onnx.ModelProto.FromString(path.read_bytes())


def _follow_links(proto: onnx.ModelProto, path: Path) -> str:
    """Names the weights files from a folder that holds them all, and returns it.

    For a model given as bytes, ONNX Runtime follows no link out of that folder, as those of a hub cache are.
    """
    external = ExternalData(path)
    entries = [entry for x in tensors_in(proto) if x.data_location == x.EXTERNAL for entry in x.external_data]
    locations = [entry for entry in entries if entry.key == "location"]
    files = {name: external.locate(name) for name in {entry.value for entry in locations}}
    folder = os.path.commonpath([path.parent.resolve(), *files.values()])
    for entry in locations:
        entry.value = files[entry.value].relative_to(folder).as_posix()
    return folder


def _name_nodes(graph: onnx.GraphProto) -> None:
    """The profile knows a node only by its name, which it writes into JSON with no escapes."""
    taken = set()
    for index, node in enumerate(nodes_in(graph)):
        if not node.name or node.name in taken or not set(node.name).isdisjoint('"\\'):
            node.name = f"node {index}"
        taken.add(node.name)


def for_oracle(feeds: Mapping[str, object]) -> dict[str, object]:
    return {name: _native(value) for name, value in feeds.items()}


def _native(value: Any) -> object:
    if isinstance(value, dict):
        return {key: item.item() for key, item in value.items()}
    if isinstance(value, tuple):
        return list(map(_native, value))
    return value if value is None else np.asarray(value, object if value.dtype == TEXT else None)


def _failed(task: str, error: Exception) -> OracleFailed:
    return OracleFailed(f"ONNX Runtime cannot {task}: {' '.join(str(error).split()).rstrip('.')}.")
