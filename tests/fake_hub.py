"""A hub on the loopback interface, which the real client downloads from."""

import contextlib
import hashlib
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import huggingface_hub
from huggingface_hub import constants


def commit_of(revision):
    return hashlib.sha1(revision.encode()).hexdigest()


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.repositories, self.gated, self.asked = {}, set(), []

    def publish(self, repository, files, revision="main"):
        """The files are there under the revision's name and under its commit."""
        revisions = self.repositories.setdefault(repository, {})
        revisions[revision] = revisions[commit_of(revision)] = commit_of(revision), files


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        repository, _, rest = self.path[1:].partition("/resolve/")
        revision, _, name = map(unquote, rest.partition("/"))
        if name:
            self.server.asked.append((revision, name))
        if repository in self.server.gated:
            return self._answer(403, {"X-Error-Code": "GatedRepo"})
        if repository not in self.server.repositories:
            return self._answer(401, {"X-Error-Code": "RepoNotFound"})
        if revision not in self.server.repositories[repository]:
            return self._answer(404, {"X-Error-Code": "RevisionNotFound"})
        commit, files = self.server.repositories[repository][revision]
        if name not in files:
            return self._answer(404, {"X-Error-Code": "EntryNotFound"})
        tag = hashlib.sha256(files[name]).hexdigest()
        return self._answer(200, {"X-Repo-Commit": commit, "ETag": f'"{tag}"'}, files[name])

    do_GET = do_HEAD

    def _answer(self, status, headers, content=b""):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(monkeypatch, cache):
    with Hub() as hub:
        endpoint = f"http://127.0.0.1:{hub.server_port}"
        download = partial(huggingface_hub.hf_hub_download, endpoint=endpoint, cache_dir=cache, token=False)
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
