"""As much of the Hub's HTTP API as an upload needs, on loopback."""

import json
import socket
from base64 import b64decode
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import pytest
from huggingface_hub import constants

REPO = "someone/model"
TOKEN = "hf_CanaryTokenOfTheStandIn"


class StandInHub(HTTPServer):
    """Holds one repository, in `folder`."""

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.folder = folder
        self.uploads = []
        """The path and content of every file in every commit."""
        self.received = b""
        """Every request's body, and the files within it decoded."""

    def answer(self, path, body):
        self.received += body
        if path == "/api/repos/create":
            return {"url": f"{self.url}/{REPO}"}
        if path == "/api/validate-yaml":
            return {}
        if path == f"/api/models/{REPO}/preupload/main":
            files = json.loads(body)["files"]
            self.received += b"".join(b64decode(file["sample"]) for file in files)
            return {"files": [{"path": f["path"], "uploadMode": "regular", "shouldIgnore": False} for f in files]}
        if path == f"/api/models/{REPO}/commit/main":
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "file":
                    self._store(line["value"]["path"], b64decode(line["value"]["content"]))
            return {"commitUrl": f"{self.url}/{REPO}/commit/{'0' * 40}", "commitOid": "0" * 40}
        return None

    def _store(self, path, content):
        self.uploads.append((path, content))
        self.received += content
        (self.folder / path).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / path).write_bytes(content)


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        answer = self.server.answer(self.path, self.rfile.read(int(self.headers["Content-Length"])))
        allowed = self.headers["Authorization"] == f"Bearer {TOKEN}"
        self.send_response(401 if not allowed else 404 if answer is None else 200)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def log_message(self, *args):
        pass


@contextmanager
def only_hub(folder):
    """Points the real client at a stand-in, and refuses every other address."""
    refused = []
    connect, resolve = socket.socket.connect, socket.getaddrinfo

    def check(address):
        if address != hub.server_address:
            refused.append(address)
            raise ConnectionRefusedError(f"{address} is not the stand-in Hub")

    with StandInHub(folder) as hub, pytest.MonkeyPatch.context() as patch:
        patch.setattr(socket.socket, "connect", lambda self, address: check(address) or connect(self, address))
        patch.setattr(socket, "getaddrinfo", lambda *args, **kwargs: check(args[:2]) or resolve(*args, **kwargs))
        patch.setenv("no_proxy", "127.0.0.1")
        patch.setattr(constants, "ENDPOINT", hub.url)
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        patch.setattr(constants, "HF_HUB_DISABLE_XET", True)  # it opens its own sockets, outside Python
        patch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)  # the developer's own
        patch.setattr("transformers.utils.hub._hf_api", None)  # a client keeps the endpoint that it was built with
        Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
    assert not refused  # background uploads swallow their errors
