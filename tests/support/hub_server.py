"""A stand-in for the Hugging Face hub on loopback, with as much of its API as reading a data set or a model takes."""

import json
import re
import threading
import time
import zlib
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import PurePosixPath
from urllib.parse import parse_qs, unquote, urlsplit

COMMIT = "c0ffee" * 6 + "c0de"
WINDOW_SECONDS = 1
_ROUTE = re.compile(
    r"(?:/api)?(?:/datasets|/models)?/([^/]+/[^/]+)(?:/(revision|tree|resolve|paths-info)/([^/]+)/?(.*))?"
)


class Hub(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.token = None
        self.private = set()
        self.repositories, self.gated, self.bytes_sent = {}, set(), Counter()
        self.requests, self.mishaps = Counter(), {}
        """By action. Each mishap answers one request: with that status, or if it is None by hanging up."""

        self.commits = {}
        """The files of each, by repository and commit."""
        self.latency = 0
        self.open_downloads = 0
        self.most_open_downloads = 0
        self.lock = threading.Lock()
        self.quota = None
        """The requests that are answered in each window. Others get 429, with the hub's header."""
        self.refusals = 0
        self._answered_by_window = Counter()

    def seconds_until_quota(self):
        """Counts a request, unless it has to wait."""
        window, elapsed = divmod(time.monotonic(), WINDOW_SECONDS)
        with self.lock:
            if self.quota is None or self._answered_by_window[window] < self.quota:
                self._answered_by_window[window] += 1
                return 0
            self.refusals += 1
        return WINDOW_SECONDS - elapsed

    def add(self, name, files, configs=None, commit=COMMIT):
        """The commit becomes that of the branch main."""
        card = {"README.md": f"---\nconfigs: {json.dumps(configs)}\n---\n".encode()} if configs else {}
        self.repositories[name] = commit, configs
        self.commits[name, commit] = files | card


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


def point_client_at(hub, monkeypatch, cache):
    """The client reads its environment when it is imported."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cache))
    monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", hub.endpoint)
    template = hub.endpoint + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", hub.endpoint)


def _entries(files):
    folders = {str(parent) for file in files for parent in PurePosixPath(file).parents} - {"."}
    return [
        *({"type": "directory", "path": folder, "oid": "0"} for folder in sorted(folders)),
        *({"type": "file", "path": file, "size": len(content), "oid": "0"} for file, content in files.items()),
    ]


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        route = _ROUTE.fullmatch(unquote(urlsplit(self.path).path))
        name, action, revision, path = route.groups() if route else [None] * 4
        if name not in self.server.repositories:
            return self._send(404, {}, {"X-Error-Code": "RepoNotFound"})
        latest, configs = self.server.repositories[name]
        self.commit = latest if revision in (None, "main") else revision
        if (name, self.commit) not in self.server.commits:
            return self._send(404, {}, {"X-Error-Code": "RevisionNotFound"})
        if seconds := self.server.seconds_until_quota():
            return self._send(429, {}, {"RateLimit": f'"resolvers";r=0;t={int(seconds)}'})
        self.server.requests[action] += 1
        if mishaps := self.server.mishaps.get(action):
            return (status := mishaps.pop()) and self._send(status, {})
        files = self.server.commits[name, self.commit]
        if action == "tree":
            return self._tree(files, path)
        if action == "paths-info":
            asked = parse_qs(self.rfile.read(int(self.headers["content-length"])).decode())["paths"]
            return self._send(200, [entry for entry in _entries(files) if entry["path"] in asked])
        if action == "resolve":
            return self._file(name, files, path)
        access = {"private": name in self.server.private, "gated": name in self.server.gated and "auto"}
        siblings = [{"rfilename": file} for file in files]
        card = {"configs": configs}
        return self._send(200, {"id": name, "sha": self.commit, "siblings": siblings, "cardData": card, **access})

    do_HEAD = do_POST = do_GET

    def _tree(self, files, folder):
        entries = [entry for entry in _entries(files) if not folder or entry["path"].startswith(f"{folder}/")]
        if folder and not entries:
            return self._send(404, {}, {"X-Error-Code": "EntryNotFound"})
        if "recursive=true" not in self.path.lower():
            entries = [entry for entry in entries if entry["path"].rpartition("/")[0] == folder]
        return self._send(200, entries)

    def _file(self, name, files, path):
        is_refused = name in self.server.gated and self.headers["authorization"] != f"Bearer {self.server.token}"
        if path not in files:
            return self._send(404, {}, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": self.commit})
        if is_refused and path != "README.md":
            return self._send(401, {}, {"X-Error-Code": "GatedRepo"})
        first, last = self.headers.get("range", "0-").removeprefix("bytes=").split("-")
        content = files[path][int(first) : int(last) + 1 if last else None]
        if self.command == "GET":
            self._wait()
            self.server.bytes_sent[path] += len(content)
        headers = {"X-Repo-Commit": self.commit, "ETag": f'"{zlib.crc32(files[path]):x}"'}
        return self._send(206 if "range" in self.headers else 200, content, headers)

    def _wait(self):
        hub = self.server
        with hub.lock:
            hub.open_downloads += 1
            hub.most_open_downloads = max(hub.most_open_downloads, hub.open_downloads)
        time.sleep(hub.latency)
        with hub.lock:
            hub.open_downloads -= 1

    def _send(self, status, content, headers=None):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        """Silent."""
