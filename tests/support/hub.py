"""Sources on loopback that can misbehave: plain files, and a small Hugging Face."""

import hashlib
import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import bankml

COMMIT = "c" * 40


def sha256(content):
    return hashlib.sha256(content).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        content = self.server.files.get(unquote(urlsplit(self.path).path).split("/", 5)[-1])
        about = {"X-Repo-Commit": COMMIT, "ETag": sha256(content or b"")}
        self._send(404 if content is None else 200, content or b"", about, cut=0)

    def do_GET(self):
        source, path = self.server, unquote(urlsplit(self.path).path)
        if path.endswith("/auth-check"):
            return self._send(*((200, b"") if source.granted else (403, b"", {"X-Error-Code": "GatedRepo"})))
        if path.startswith("/api/models/"):
            source.listed.append(path)
            return self._send(200, json.dumps(self._listing("/tree/" in path)).encode())
        content = source.files.get(name := path.partition(f"/resolve/{COMMIT}/")[2] or path[1:])
        source.fetched.append(name)
        start = int(self.headers.get("Range", "bytes=0-")[6:-1])
        source.starts.append(start)
        fault = source.faults.pop(0) if source.faults else None
        if content is None or isinstance(fault, int) or start >= len(content):
            return self._send(fault or (404 if content is None else 416), b"")
        start = 0 if "ignores Range" in (fault or "") else start
        body = content[start:]
        if "wrong" in (fault or ""):
            kept = len(body) - 1 if "end" in fault else 0
            body = body[:kept] + bytes(byte ^ 1 for byte in body[kept:])
        part = {"Content-Range": f"bytes {start}-{len(content) - 1}/{len(content)}"} if start else {}
        return self._send(
            206 if start else 200, body, part, len(content) // 4 if "cut" in (fault or "") else None
        )

    def _listing(self, is_tree):
        if not is_tree:
            return {
                "id": "owner/repo",
                "sha": COMMIT,
                "cardData": {"license": "mit"},
                "gated": self.server.gated,
                "siblings": [{"rfilename": name} for name in self.server.files],
            }
        return [
            {"type": "file", "path": name, "size": len(content), "oid": "0" * 40}
            | {"lfs": {"oid": sha256(content), "size": len(content), "pointerSize": 1}}
            for name, content in self.server.files.items()
        ]

    def _send(self, status, body, headers=None, cut=None):
        self.send_response(status)
        for name, value in ((headers or {}) | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        with suppress(ConnectionError):  # a client may have read all that it needs
            self.wfile.write(body[:cut])

    def log_message(self, *_):
        pass


@contextmanager
def file_source(files):
    """Each download takes the next of `faults`, and adds the offset that it asked for to `starts`.

    `fetched` lists the names.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as source:
        source.files, source.faults, source.starts, source.fetched = files, [], [], []
        source.gated, source.granted, source.listed = False, False, []
        source.url = f"http://127.0.0.1:{source.server_port}"
        threading.Thread(target=source.serve_forever, args=(0.01,)).start()
        try:
            yield source
        finally:
            source.shutdown()


def import_file(path, name):
    content = path.read_bytes()
    with file_source({"model.gguf": content}) as source:
        return bankml.pull(f"{source.url}/model.gguf", name, sha256=sha256(content), progress=False)
