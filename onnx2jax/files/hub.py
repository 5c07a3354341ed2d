"""Files on the Hugging Face Hub, named as `hf://owner/repository@revision/path`."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path, PurePath, PurePosixPath
from urllib.parse import unquote

from onnx2jax.errors import InvalidInput, InvalidModel, ModelNotFound, Unsupported, plain

_NAME = r"\w[\w.-]*"
_REVISION = r"refs/pr/\d+|refs/convert/[\w.-]+|[^/]+"  # any other slash in one is written %2F
_ADDRESS = re.compile(
    rf"hf://?(?:(?P<kind>model|dataset|space)s/)?(?P<repository>{_NAME}/{_NAME})"
    rf"(?:@(?P<revision>{_REVISION}))?(?:/(?P<path>.*))?"
)
_WEB_PAGE = re.compile(
    rf"(?:https?:/)?(?:www\.)?(?:huggingface|hf)\.co/(?P<repository>(?:datasets/|spaces/)?{_NAME}/{_NAME})"
    rf"(?:/(?:blob|resolve|raw|tree)/(?P<revision>{_REVISION})(?:/(?P<path>[^?#]*))?)?(?:[?#].*)?"
)
_BARE_NAME = re.compile(
    rf"(?P<repository>{_NAME}/{_NAME})(?:@(?P<revision>{_REVISION}))?(?:/(?P<path>.+\.onnx))?"
)
_SOME_FILE = "path/to/model.onnx"


@dataclass(frozen=True)
class HubFile:
    kind: str
    repository: str
    revision: str | None
    path: PurePosixPath

    def download(self) -> "Downloaded":
        local = self._fetch()
        # The cache keeps a file as snapshots/<commit>/<path>. A branch may move on before the next download.
        commit = local.parents[len(self.path.parts) - 1].name
        return Downloaded(replace(self, revision=commit), local)

    def _fetch(self) -> Path:
        try:
            from huggingface_hub import errors, hf_hub_download
        except ImportError:
            raise Unsupported("an hf:// address needs huggingface_hub: pip install 'onnx2jax[hub]'") from None
        name, file = repr(self.repository), repr(str(self.path))
        log_in = "log in with `hf auth login`, or set HF_TOKEN"
        try:
            return Path(
                hf_hub_download(self.repository, str(self.path), repo_type=self.kind, revision=self.revision)
            )
        except errors.GatedRepoError as error:
            raise InvalidModel(f"{name} is gated. Ask for access on its page; then {log_in}.") from error
        except errors.RepositoryNotFoundError as error:
            raise ModelNotFound(f"the hub has no repository {name}. If it is private, {log_in}.") from error
        except errors.RevisionNotFoundError as error:
            raise ModelNotFound(f"{name} has no branch, tag or commit {self.revision!r}") from error
        except errors.LocalEntryNotFoundError as error:
            raise ModelNotFound(
                f"{file} of {name} is not in the cache, and the hub is out of reach or refuses it. "
                f"Check the connection, and that HF_HUB_OFFLINE is not set. ({_reason(error)})"
            ) from error
        except errors.EntryNotFoundError as error:
            raise ModelNotFound(f"{name} has no file {file}. Its page lists those that it has.") from error
        except Exception as error:  # those of its HTTP clients share no base class
            raise InvalidModel(f"cannot download {file} of {name}: {_reason(error)}") from error


@dataclass(frozen=True)
class Downloaded:
    source: HubFile
    local: Path

    def fetch_beside(self, relative: PurePath) -> None:
        """Puts a file of the same commit at that place in this one's folder."""
        replace(self.source, path=self.source.path.parent / relative.as_posix()).download()


def hub_file(path: Path) -> HubFile | None:
    """None for a local path. A `Path` has only one of the two slashes of `hf://`."""
    if path.parts[:1] != ("hf:",) or os.path.exists(path):
        return None
    address = "hf://" + "/".join(path.parts[1:])
    found = _ADDRESS.fullmatch(address)
    if found is None or ".." in path.parts:
        raise InvalidInput(f"{address!r} is not of the form 'hf://owner/repository/{_SOME_FILE}'")
    if not found["path"]:
        raise InvalidInput(f"{address!r} is a repository. Name a file in it: {f'{address}/{_SOME_FILE}'!r}")
    revision = found["revision"] and unquote(found["revision"])
    return HubFile(found["kind"] or "model", found["repository"], revision, PurePosixPath(found["path"]))


def address_meant(missing: Path) -> str | None:
    """The address for a path that is no file, and looks like a name or a link on the hub."""
    if found := _WEB_PAGE.fullmatch(missing.as_posix()):
        path = unquote(found["path"] or "")
    elif (found := _BARE_NAME.fullmatch(missing.as_posix())) and not os.path.exists(missing.parts[0]):
        path = found["path"] or ""
        if not path and missing.suffix == ".onnx":  # a folder and a file
            return None
    else:
        return None
    revision = "" if found["revision"] in (None, "main") else f"@{found['revision']}"
    return f"hf://{found['repository']}{revision}/{path if PurePosixPath(path).suffix else _SOME_FILE}"


def _reason(error: Exception) -> str:
    return plain(" ".join(str(error.__cause__ or error).split()))
