"""Models and data sets by Hub name, from a stand-in Hub on this machine's loopback."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import tiny
import torch
from safetensors.torch import load_file

COMMIT = "0" * 40
OTHER = "1" * 40  # a model's listing names this commit, though its files are those of COMMIT
# Runs several command lines in one process. `datasets` would also ask a second host for Parquet.
COMMANDS = """
import contextlib, json, sys, time, datasets
import rteafor
time.sleep = lambda seconds: None  # between the tries of a download
datasets.config.USE_PARQUET_EXPORT = False
for words in json.loads(sys.argv[1]):
    with contextlib.suppress(SystemExit), contextlib.redirect_stderr(sys.stdout):
        rteafor.main(words)
"""


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path.partition("?")[0]
        pattern = r"(?:/api)?(?:/models|/datasets)?/([^/]+/[^/]+)/?(\w*)/?[^/]*/?(.*)"
        match = re.fullmatch(pattern, path)
        if not match or match[1] not in self.server.repositories:
            return self.reply(404, b"", "RepoNotFound")
        name, action, file = match.groups()
        files = self.server.repositories[name]
        if self.server.is_dropping and file != "config.json":
            return  # the connection closes with no answer
        if action == "resolve" and file in files:
            self.server.delivered.add(file)
            return self.reply(200, files[file])
        if file or OTHER in path:
            return self.reply(404, b"", "EntryNotFound")
        tree = [{"type": "file", "path": f, "size": len(files[f]), "oid": COMMIT} for f in files]
        sha = OTHER if "/models/" in path else COMMIT
        info = {"id": name, "sha": sha, "siblings": [{"rfilename": f} for f in files]}
        self.reply(200, json.dumps(tree if action == "tree" else info).encode())

    do_HEAD = do_GET

    def reply(self, status, body, error=None):
        self.send_response(status)
        headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(body).hexdigest()}
        headers |= {"Content-Length": len(body)} | ({"X-Error-Code": error} if error else {})
        for header, value in headers.items():
            self.send_header(header, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(script, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:

        def run(*commands, **variables):
            variables |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}"}
            variables |= {"HF_HOME": str(tmp_path / "home"), "HF_HUB_CACHE": str(tmp_path / "hub")}
            variables |= {"HF_UPDATE_DOWNLOAD_COUNTS": "0", "HF_HUB_DISABLE_TELEMETRY": "1"}
            lines = json.dumps([command.split() for command in commands])
            out, err = script(
                "-c", COMMANDS, lines, **{"HF_HUB_OFFLINE": "0"} | variables
            ).communicate()
            assert "Traceback" not in err, err
            return [line for line in out.splitlines() if line.startswith(("error", "Saved"))]

        server.repositories, server.delivered, server.run = {}, set(), run
        server.is_dropping = False
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


@pytest.mark.long
def test_by_name_and_then_without_a_connection(hub, hf_folders, pairs_folder, tmp_path):
    pegasus = tiny.contents(hf_folders["pegasus"])
    del pegasus["model.safetensors"]  # as google/pegasus-large, it has only a pickle
    torch.save(load_file(hf_folders["pegasus"] / "model.safetensors"), tmp_path / "weights")
    hub.repositories = {
        "us/pegasus": pegasus | {"pytorch_model.bin": (tmp_path / "weights").read_bytes()},
        "us/bart": tiny.contents(hf_folders["bart"]) | {"tf_model.h5": b"large"},
        "us/t5": {"config.json": b'{"model_type": "t5"}', "model-1.safetensors": b"large"},
        "us/pairs": tiny.contents(pairs_folder),
    }
    results = hub.run(
        "evaluate --dataset us/pairs --model us/pegasus --max-len 5 --out a",
        "--dataset us/pairs --model us/bart --steps 1 --max-len 5 --out b",
        "--dataset us/pairs --model us/t5",
        "--dataset us/pairs --model us/brat",
        "--dataset us/piars --model us/bart",
    )
    assert results[:2] == ["Saved in a", "Saved in b"]
    assert "Use a BART or a PEGASUS" in results[2]
    assert "us/brat" in results[3] and "Check the spelling" in results[3]
    assert "us/piars" in results[4] and "Check the name" in results[4]
    assert not hub.delivered & {"tf_model.h5", "model-1.safetensors"}
    assert len(tiny.read_jsonl(tmp_path / "a/predictions.jsonl")) == 5

    offline = hub.run(
        "evaluate --dataset us/pairs --model us/pegasus --max-len 5 --out c",
        "--dataset xsum",
        "--dataset xsum --model us/bart",
        HF_HUB_OFFLINE="1",
    )
    assert offline[0] == "Saved in c"  # from the cache
    assert "facebook/bart-large" in offline[1] and "the connection" in offline[1]
    assert "EdinburghNLP/xsum" in offline[2] and "the connection" in offline[2]


@pytest.mark.long
def test_a_connection_that_drops_before_the_weights(hub, hf_folders, pairs_folder):
    hub.repositories = {"us/bart": tiny.contents(hf_folders["bart"])}
    words = f"evaluate --dataset {pairs_folder} --model us/bart --max-len 5 --out a"
    hub.is_dropping = True
    for offline in "01":
        [message] = hub.run(words, HF_HUB_OFFLINE=offline)
        assert "type the command again" in message and "Copy" not in message
    hub.is_dropping = False
    assert hub.run(words) == ["Saved in a"]
