"""A Hugging Face hub on this machine, which serves folders as repositories."""

import hashlib
import json
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.commits, self.main = {}, {}
        self.delay, self.status = 0, None  # of every answer
        self.requests, self.downloaded = [], []
        # By a file's name, what each of its next downloads sends in place of its bytes. Fewer make a broken connection.
        self.faults = {}
        self.on_download = lambda name: None

    def push(self, repo, folder):
        """Makes the folder's files the repository's main branch, and returns the commit."""
        files = {one.relative_to(folder).as_posix(): one.read_bytes() for one in folder.rglob("*") if one.is_file()}
        self.main[repo] = commit = hashlib.sha1(repr((repo, sorted(files.items()))).encode()).hexdigest()
        self.commits[commit] = files
        return commit


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append(path)
        time.sleep(hub.delay)
        owner, name, *rest = path.removeprefix("/api/models").strip("/").split("/", 4)
        verb, revision, file = (*rest, "", "", "")[:3]
        commit, body = revision if revision in hub.commits else hub.main.get(f"{owner}/{name}"), None
        if commit is not None:
            files = hub.commits[commit]
            if verb == "resolve":
                body = files.get(file)
                hub.downloaded += [file] * (self.command == "GET")
            elif verb == "tree":
                body = json.dumps([_row(one, files[one]) for one in files]).encode()
            else:
                siblings = [{"rfilename": one} for one in files]
                body = json.dumps({"id": f"{owner}/{name}", "sha": commit, "siblings": siblings}).encode()
        with suppress(OSError):  # the client gave up
            self.send_response(hub.status or (404 if body is None else 200))
            body = body or b""
            etag = _row(file, body).get("lfs", {}).get("oid") or _oid(body)
            for key, value in {"Content-Length": len(body), "X-Repo-Commit": commit, "ETag": etag}.items():
                self.send_header(key, str(value))
            self.end_headers()
            if verb == "resolve" and self.command == "GET":
                hub.on_download(file)
                body = (hub.faults.get(file) or [body]).pop(0)
            self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


def _row(name, content):
    """A file as the hub lists it. GGUF files are kept in Git LFS, which names them by their SHA-256."""
    row = {"type": "file", "path": name, "size": len(content), "oid": _oid(content)}
    large = {"oid": hashlib.sha256(content).hexdigest(), "size": len(content), "pointerSize": 134}
    return row | {"lfs": large} if name.endswith(".gguf") else row


def _oid(content):
    return hashlib.sha1(content).hexdigest()


@contextmanager
def serving(monkeypatch, cache):
    """This process's hub client talks to the mock, and keeps its downloads in `cache`."""
    with MockHub() as hub:
        threading.Thread(target=hub.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        address = f"http://127.0.0.1:{hub.server_port}"
        settings = {"ENDPOINT": address, "HF_HUB_OFFLINE": False, "HF_HUB_CACHE": str(cache)}
        settings["HUGGINGFACE_CO_URL_TEMPLATE"] = address + "/{repo_id}/resolve/{revision}/{filename}"
        for name, value in settings.items():
            monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        try:
            yield hub
        finally:
            hub.shutdown()
