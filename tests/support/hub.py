"""A stand-in for the Hugging Face hub on loopback."""

import contextlib
import hashlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

from huggingface_hub import constants
from huggingface_hub.utils import _http

from tests.support.tokenizer_folders import save_chat_model

NAME, OLD, NEW = "someone/chat", "a" * 40, "b" * 40
HANG_UP = 0


class Handler(BaseHTTPRequestHandler):
    """The hub's route for files, /ID/resolve/REVISION/FILE."""

    def do_HEAD(self):
        hub, (name, _, rest) = self.server, self.path[1:].partition("/resolve/")
        revision, _, file = rest.partition("/")
        commit = hub.refs.get(revision, revision)
        if (failure := hub.failures.get(file, hub.failures.get("*"))) is not None:
            return None if failure == HANG_UP else self.reply(failure)
        if name.startswith(f"api/models/{NAME}/tree/{OLD}?"):
            files = sorted(hub.commits[OLD].iterdir())
            listed = [{"type": "file", "path": f.name, "size": f.stat().st_size} for f in files]
            oids = [{"oid": hashlib.sha1(file.read_bytes()).hexdigest()} for file in files]
            return self.reply(200, json.dumps(list(map(dict.__or__, listed, oids))).encode())
        if name.startswith("api/"):
            return self.reply(404, error="EntryNotFound")
        if name != NAME:
            return self.reply(404, error="RepoNotFound")
        if commit not in hub.commits:
            return self.reply(404, error="RevisionNotFound")
        if not (path := hub.commits[commit] / file).is_file():
            return self.reply(404, error="EntryNotFound" if hub.explains else None, commit=commit)
        return self.reply(200, path.read_bytes(), commit=commit)

    do_GET = do_HEAD

    def reply(self, status, body=b"", error=None, commit=None):
        self.send_response(status)
        headers = {"X-Error-Code": error, "X-Repo-Commit": commit, "Content-Length": str(len(body))}
        for name, value in (headers | {"ETag": hashlib.sha1(body).hexdigest()}).items():
            if value:
                self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def save_commits(tmp_path_factory):
    return {
        commit: save_chat_model(tmp_path_factory.mktemp("commit"), seed, max_shard_size=size)
        for seed, (commit, size) in enumerate({OLD: "1GB", NEW: "8KB"}.items())
    }


@contextlib.contextmanager
def serving(commits, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.commits, server.refs = commits, {"main": OLD, "v2": NEW}
        server.failures, server.explains = {}, True
        url = f"http://127.0.0.1:{server.server_port}"
        for name, value in {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        # The client waits 23 s in all between its retries.
        monkeypatch.setattr(_http, "time", SimpleNamespace(**vars(time) | {"sleep": lambda _: 0}))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
