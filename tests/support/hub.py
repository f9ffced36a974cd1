"""A stand-in for the Hub on loopback, which serves one folder as a gated model."""

import contextlib
import hashlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

NAME, COMMIT, TOKEN = "org/gated", "c0ffee" * 6 + "abcd", "hf_sesame4711"


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        if path.startswith(f"/api/models/{NAME}"):
            files = [{"rfilename": file.name} for file in hub.folder.iterdir()]
            return self._answer(200, json.dumps({"id": NAME, "sha": COMMIT, "siblings": files}).encode())
        if not path.startswith(f"/{NAME}/resolve/"):
            return self._answer(404, b"", {"X-Error-Code": "RepoNotFound"})
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self._answer(403 if self.headers["Authorization"] else 401, b"", {"X-Error-Code": "GatedRepo"})
        data = (hub.folder / (file := path.rpartition("/")[2])).read_bytes()
        if self.command == "GET" and file.endswith(".safetensors"):
            hub.downloads.append((file, time.monotonic()))
            time.sleep(hub.seconds)
        self._answer(200, data, {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha256(data).hexdigest()})

    def _answer(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving_hub(folder, seconds=0.0):
    """Each file of weights takes so many seconds. `downloads` has their names, with the time at which they began."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as hub:
        hub.folder, hub.seconds, hub.downloads = Path(folder), seconds, []
        hub.url = f"http://127.0.0.1:{hub.server_port}"
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
