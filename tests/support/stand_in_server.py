"""Run as vLLM's or SGLang's server module, it answers as that does, with the log-probabilities that the job stored."""

import argparse
import json
import os
import signal
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

parser = argparse.ArgumentParser(allow_abbrev=False)
parser.add_argument("--host")
parser.add_argument("--port", type=int)
parser.add_argument("--model-path")
parser.add_argument("--offset", type=float, default=0)
parser.add_argument("--fail")
parser.add_argument("--hang", action="store_true")
options, _ = parser.parse_known_args()
Path(os.environ["SERVER_RECORD"]).write_text(json.dumps({"pid": os.getpid(), "arguments": sys.argv[1:]}))
if options.fail:
    raise KeyError(options.fail)
if options.hang:
    signal.pause()
stored = json.loads(Path(options.model_path or sys.argv[2], "rayquant-logprobs.json").read_text())


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer({})

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        row = request.get("prompt") or request["input_ids"]
        values = [value + options.offset for value in stored["values"][stored["rows"].index(row)]]
        places = list(zip(values, row[1:], strict=True))
        if self.path == "/generate":
            self.answer({"meta_info": {"input_token_logprobs": [(None, row[0]), *places]}})
        else:
            logprobs = [None, *({token: {"logprob": value}} for value, token in places)]
            self.answer({"choices": [{"prompt_logprobs": logprobs}]})

    def answer(self, content):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())


HTTPServer((options.host, options.port), Handler).serve_forever()
