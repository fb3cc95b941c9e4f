"""Reading real offline wandb runs back, and a stand-in for wandb's server on loopback."""

import contextlib
import gzip
import json
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.util import find_spec
from pathlib import Path


def segments(run_dir):
    """The records of each offline segment, oldest first, as wandb's own reader gives them."""
    core = Path(find_spec("wandb").origin).parent / "bin" / "wandb-core"
    command = [core, "leet", "inspect", "--no-observability", "--json", "--run-file"]
    return [
        [json.loads(line) for line in subprocess.check_output([*command, log]).splitlines()]
        for log in sorted(run_dir.glob("wandb/offline-run-*/*.wandb"))
    ]


def history(run_dir):
    return [r["history"]["item"] for s in segments(run_dir) for r in s if r["type"] == "history"]


def described(run_dir):
    """What each segment says of its run: id, name, group and config."""
    return [next(r["run"] for r in records if r["type"] == "run") for records in segments(run_dir)]


class Server(ThreadingHTTPServer):
    """Answers just enough for the real client to send a run or a view, and keeps what it gets."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.up = threading.Event()
        self.up.set()
        self.history, self.summary, self.runs, self.views = [], {}, [], []
        self.received = b""  # the body of every request
        self.deleted = set()  # the ids of runs
        self.refuses_rows = False

    def delete_run(self):
        self.deleted.add(self.runs[0]["name"])
        self.history, self.summary, self.runs = [], {}, []

    def refusal(self, path, body):
        """The status and the message with which a request is refused, if it is."""
        name = (body.get("variables") or {}).get("name")
        if path.endswith("file_stream") and self.refuses_rows:
            return 403, "permission denied"
        if "upsertBucket" in body.get("query", "") and name in self.deleted:
            return 409, f"run {name} was previously created and deleted; try a new run id"
        return None

    def handle_error(self, request, client_address):
        """Clients are killed in mid-request here."""

    def answer(self, path, body):
        if path.endswith("file_stream"):
            files = body.get("files", {})
            if history := files.get("wandb-history.jsonl"):
                self.history[history["offset"] :] = map(json.loads, history["content"])
            if summary := files.get("wandb-summary.json"):
                self.summary = json.loads(summary["content"][-1])
            return {}
        query, variables = body.get("query", ""), body.get("variables") or {}
        name = variables.get("project") or "lockstep"
        project = {"id": "p", "name": name, "entity": {"id": "e", "name": "team"}}
        if "upsertBucket" in query:
            self.runs.append(variables)
            bucket = {"id": "b", "name": variables.get("name"), "project": project}
            return {"data": {"upsertBucket": {"bucket": bucket}}}
        if "upsertView" in query:
            self.views.append(variables)
            return {"data": {"upsertView": {"view": {"id": "v", "name": variables["name"]}}}}
        if "createRunFiles" in query:
            url = f"http://127.0.0.1:{self.server_port}/upload"
            files = [{"name": name, "uploadUrl": url} for name in variables["files"]]
            return {"data": {"createRunFiles": {"uploadHeaders": [], "files": files}}}
        if "RunResumeStatus" in query:
            return {"data": {"model": {**project, "bucket": self._resumed(variables["name"])}}}
        if "viewer" in query:
            viewer = {"id": "u", "entity": "team", "username": "team", "name": "team"}
            return {"data": {"viewer": viewer}}
        return {"data": {}}

    def config(self):
        """The run's latest, as JSON."""
        return next((run["config"] for run in reversed(self.runs) if run.get("config")), "{}")

    def _resumed(self, name):
        return (self.history or None) and {
            "id": "b",
            "name": name,
            "summaryMetrics": json.dumps(self.summary),
            "historyLineCount": len(self.history),
            "historyTail": json.dumps([json.dumps(self.history[-1])]),
            "eventsLineCount": 0,
            "eventsTail": "[]",
            "logLineCount": 0,
            "config": self.config(),
            "wandbConfig": '{"t": 1}',
        }


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.headers["Content-Encoding"] == "gzip":
            body = gzip.decompress(body)
        self.server.up.wait()
        self.server.received += body
        if refusal := self.server.refusal(self.path, json.loads(body)):
            status, content = refusal[0], {"errors": [{"message": refusal[1]}]}
        else:
            status, content = 200, self.server.answer(self.path, json.loads(body))
        answer = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(answer)))
        self.end_headers()
        self.wfile.write(answer)

    def do_PUT(self):
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        self.server.received += body
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(monkeypatch, home):
    """Point wandb at a `Server`, with none of the user's own credentials or settings."""
    with Server() as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        # wandb's probes of the machine would otherwise ask a cloud's metadata address.
        addresses = ("WANDB_BASE_URL", "WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL")
        for name in (*addresses, "HTTP_PROXY", "HTTPS_PROXY"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1,localhost")
        monkeypatch.setenv("NETRC", str(home / "netrc"))
        for name in ("CONFIG", "CACHE", "DATA"):
            monkeypatch.setenv(f"WANDB_{name}_DIR", str(home / name.lower()))
        for name in ("MODE", "API_KEY", "IDENTITY_TOKEN_FILE", "PROJECT", "ENTITY"):
            monkeypatch.delenv(f"WANDB_{name}", raising=False)
        yield server
        server.up.set()
        server.shutdown()
