"""A stand-in for the Hugging Face hub on loopback, with as much of its API as reading a data set or a model takes."""

import json
import re
import threading
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "c0ffee" * 6 + "c0de"
_ROUTE = re.compile(r"(?:/api)?(?:/datasets|/models)?/([^/]+/[^/]+)(?:/(revision|tree|resolve)/([^/]+)/?(.*))?")


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.token = None
        self.repositories, self.gated, self.bytes_sent = {}, set(), Counter()
        self.requests, self.mishaps = Counter(), {}
        """By action. Each mishap answers one request: with that status, or if it is None by hanging up."""

    def add(self, name, files, configs=None):
        self.repositories[name] = files, configs


@contextmanager
def running_hub():
    with Hub() as hub:
        thread = threading.Thread(target=hub.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield hub
        finally:
            hub.shutdown()
            thread.join()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        route = _ROUTE.fullmatch(unquote(urlsplit(self.path).path))
        name, action, revision, path = route.groups() if route else [None] * 4
        if name not in self.server.repositories:
            return self._send(404, {}, {"X-Error-Code": "RepoNotFound"})
        if revision not in (None, "main", COMMIT):
            return self._send(404, {}, {"X-Error-Code": "RevisionNotFound"})
        self.server.requests[action] += 1
        if mishaps := self.server.mishaps.get(action):
            return (status := mishaps.pop()) and self._send(status, {})
        files, configs = self.server.repositories[name]
        if action == "tree":
            inside = [file for file in files if file.rpartition("/")[0] == path]
            return self._send(200, [{"type": "file", "path": f, "size": len(files[f]), "oid": "0"} for f in inside])
        if action != "resolve":
            siblings = [{"rfilename": file} for file in files]
            return self._send(200, {"id": name, "sha": COMMIT, "siblings": siblings, "cardData": {"configs": configs}})
        if name in self.server.gated and self.headers["authorization"] != f"Bearer {self.server.token}":
            return self._send(401, {}, {"X-Error-Code": "GatedRepo"})
        first, last = self.headers.get("range", "0-").removeprefix("bytes=").split("-")
        content = files[path][int(first) : int(last) + 1 if last else None]
        self.server.bytes_sent[path] += len(content)
        return self._send(206, content)

    def _send(self, status, content, headers=None):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(key, str(value))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        """Silent."""
