"""A stand-in on loopback for the part of Google Cloud Storage's JSON API that pyarrow's client uses."""

import json
import multiprocessing
import re
import threading
import uuid
from collections import Counter
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from multiprocessing.managers import BaseManager
from urllib.parse import parse_qsl, unquote, urlsplit

BUCKET = "bucket"


class Storage(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.objects = {}
        self.created = {}
        self.uploads = {}
        self.refuses_uploads = False
        self.requests = Counter()
        self.refuses_every = 0
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def reset(self):
        self.objects = {}
        self.refuses_uploads = False
        self.requests.clear()
        self.refuses_every = 0

    def answer_429(self, every):
        self.refuses_every = every

    def request_counts(self):
        return self.requests

    def refuse_uploads(self):
        self.refuses_uploads = True

    def get(self, name):
        return self.objects[name]

    def uri(self, path):
        return f"gs://anonymous@{BUCKET}/{path}?endpoint_override=127.0.0.1:{self.server_port}&scheme=http"

    def put(self, name, content):
        self.created[name] = datetime.now(UTC).isoformat()
        self.objects[name] = content

    def upload(self, folder, prefix):
        for file in folder.iterdir():
            self.put(f"{prefix}/{file.name}", file.read_bytes())
        return self.uri(prefix)

    def names(self, prefix=""):
        return sorted(name for name in list(self.objects) if name.startswith(prefix))

    def describe(self, name):
        size = str(len(self.objects.get(name, b"")))
        return {"bucket": BUCKET, "name": name, "size": size, "generation": "1", "timeCreated": self.created[name]}

    def handle_error(self, request, client_address):
        """The client hangs up once it has the bytes that it wanted."""


class StorageProcess(BaseManager):
    """The client holds the interpreter's lock during some requests, so a thread could not answer them."""

    def __init__(self):
        super().__init__(ctx=multiprocessing.get_context("spawn"))


StorageProcess.register("Storage", Storage)


class _Handler(BaseHTTPRequestHandler):
    def parse_request(self):
        is_valid = super().parse_request()
        url = urlsplit(self.path)
        self.route = url.path
        self.query = dict(parse_qsl(url.query))
        self.object = unquote(url.path.partition("/o/")[2])
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        return is_valid

    def do_GET(self):
        server = self.server
        if server.refuses_every and (server.requests.total() + 1) % server.refuses_every == 0:
            server.requests["refused"] += 1
            return self._fail(429)
        server.requests["objects" if self.object else "listings"] += 1
        if self.route.endswith("/o"):
            return self._list()
        if not self.object:
            return self._send(200, {"name": BUCKET})
        if (content := self.server.objects.get(self.object)) is None:
            return self._fail(404)
        if self.query.get("alt") != "media":
            return self._send(200, self.server.describe(self.object))
        first = int(re.match(r"bytes=(\d+)", self.headers.get("Range", "bytes=0"))[1])
        if not first:
            return self._send(200, content)
        return self._send(206, content[first:], {"Content-Range": f"bytes {first}-{len(content) - 1}/{len(content)}"})

    def do_POST(self):
        session = uuid.uuid4().hex
        self.server.uploads[session] = (self.query.get("name") or json.loads(self.body)["name"], bytearray())
        self._send(200, b"", {"Location": f"http://127.0.0.1:{self.server.server_port}/upload?session={session}"})

    def do_PUT(self):
        if self.server.refuses_uploads:
            return self._fail(403)
        name, content = self.server.uploads[self.query["session"]]
        content += self.body
        if self.headers["Content-Range"].endswith("/*"):
            return self._send(308, b"", {"Range": f"bytes=0-{len(content) - 1}"} if content else {})
        self.server.put(name, bytes(content))
        return self._send(200, self.server.describe(name))

    def do_DELETE(self):
        if self.server.objects.pop(self.object, None) is None:
            return self._fail(404)
        return self._send(204, b"")

    def _list(self):
        """With a delimiter, deeper objects are summed up as prefixes, which are not objects."""
        prefix = self.query.get("prefix", "")
        items, prefixes = [], set()
        for name in self.server.names(prefix):
            folder, is_deeper, _ = name.removeprefix(prefix).partition("/")
            if is_deeper and self.query.get("delimiter"):
                prefixes.add(f"{prefix}{folder}/")
            else:
                items.append(self.server.describe(name))
        return self._send(200, {"items": items, "prefixes": sorted(prefixes)})

    def _fail(self, status):
        return self._send(status, {"error": {"code": status, "message": "refused"}})

    def _send(self, status, content, headers=None):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        """Silent."""
