"""A loopback mock of the Hub's API for creating repositories and committing files, with Git LFS."""

import base64
import json
import re
import threading
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

USER = "ana"
TOKEN = "hf_mockWriteToken"


@dataclass
class Repository:
    is_private: bool
    files: dict[str, bytes] = field(default_factory=dict)


class _Handler(BaseHTTPRequestHandler):
    def handle_request(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.request_bodies.append(body)
        status, response = self.build_response(self.path.partition("?")[0], body)
        content = json.dumps(response).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PUT = handle_request

    def build_response(self, path, body):
        hub = self.server
        if path.startswith("/lfs/"):
            hub.lfs_objects[path.removeprefix("/lfs/")] = body
            return 200, {}
        if self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return 401, {"error": "Invalid credentials"}
        if path == "/api/whoami-v2":
            return 200, {"name": USER}
        if path == "/api/validate-yaml":
            return 200, {"errors": [], "warnings": []}
        if path.endswith("/info/lfs/objects/batch"):
            objects = json.loads(body)["objects"]
            for item in objects:
                item["actions"] = {"upload": {"href": f"{hub.url}/lfs/{item['oid']}"}}
            return 200, {"objects": objects}
        if path == "/api/repos/create":
            return self.create_repository(json.loads(body))
        kind, name, action = re.fullmatch(r"/api/(\w+)s/([^/]+/[^/]+)/?([\w-]*).*", path).groups()
        if not (repository := hub.repositories[kind].get(name)):
            return 404, {"error": "Repository not found"}
        if not action:
            siblings = [{"rfilename": file_name} for file_name in repository.files]
            return 200, {"id": name, "private": repository.is_private, "siblings": siblings}
        if not name.startswith(f"{USER}/") or (action == "commit" and hub.refuses_commits):
            return 403, {"error": "No write access"}
        if action == "preupload":
            files = json.loads(body)["files"]
            for file in files:
                is_binary = file["path"].endswith((".safetensors", ".parquet", ".npy"))
                file |= {"uploadMode": "lfs" if is_binary else "regular", "shouldIgnore": False}
            return 200, {"files": files}
        if action == "commit":
            self.apply_commit(repository, map(json.loads, body.splitlines()))
        return 200, {"commitUrl": f"{hub.url}/{name}/commit/{'a' * 40}", "commitOid": "a" * 40}

    def create_repository(self, request):
        kind, name = request.get("type", "model"), f"{request['organization']}/{request['name']}"
        url = f"{self.server.url}/{'datasets/' if kind == 'dataset' else ''}{name}"
        if request["organization"] != USER:
            return 403, {"error": "You cannot create a repository in this namespace"}
        if name in self.server.repositories[kind]:
            return 409, {"error": "You already created this repository", "url": url}
        self.server.repositories[kind][name] = Repository(request.get("visibility") == "private")
        return 200, {"url": url}

    def apply_commit(self, repository, operations):
        for operation in operations:
            value = operation["value"]
            match operation["key"]:
                case "file":
                    repository.files[value["path"]] = base64.b64decode(value["content"])
                case "lfsFile":
                    repository.files[value["path"]] = self.server.lfs_objects[value["oid"]]
                case "deletedFile":
                    del repository.files[value["path"]]

    def log_message(self, *_):
        pass


@contextmanager
def serve_hub(monkeypatch):
    """Yield a running mock, at which `huggingface_hub` is pointed and logged in."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as hub:
        hub.url = f"http://127.0.0.1:{hub.server_port}"
        hub.repositories = defaultdict(dict)  # By type, then by name.
        hub.lfs_objects, hub.request_bodies, hub.refuses_commits = {}, [], False
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", hub.url)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_XET", True)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        threading.Thread(target=hub.serve_forever, args=(0.01,)).start()
        try:
            yield hub
        finally:
            hub.shutdown()
