"""A gs:// workdir, through the real clients (gcsfs and TensorStore), on a bucket that this file serves on loopback."""

import http.server
import itertools
import json
import os
import re
import socket
import subprocess
import sys
import threading
import urllib.parse

import pytest
from toy_models import assert_close
from toys import command, losses, saved_weights, toy_config, toy_flags

import aiayn
from aiayn.experiment import run_experiment
from aiayn.runs.run import Run

pytestmark = pytest.mark.extras

PATIENCE = 150  # seconds; reached only by a process that hangs
WORKDIR = "gs://bucket/run"
PRELUDE = """
import os, sys, aiayn.runs.lock
aiayn.runs.lock.RENEWAL_SECONDS = 1.0
# TensorFlow has a client of its own, which knows of no emulator. It must never be loaded.
sys.addaudithook(lambda event, details: event == "import" and details[0].startswith("tensorflow.") and os._exit(99))
"""
READER = f"""
from aiayn.cli.main import dispatch
print(aiayn.load({WORKDIR!r}).steps)
print("waiting", file=sys.stderr, flush=True)
sys.stdin.read()  # meanwhile, another process trains on
print((model := aiayn.load({WORKDIR!r})).steps, model.score(["1 2"], ["b c"]))
dispatch(["average", "--workdir={WORKDIR}", "--last=2"])
print((model := aiayn.load({WORKDIR!r})).steps, model.score(["1 2"], ["b c"]))
"""
MISSING = 404, {"error": {"code": 404, "message": "Not Found"}}


class Bucket:
    """The part of Cloud Storage's JSON API that the clients use. gcp-storage-emulator lacks the preconditions."""

    def __init__(self):
        self.objects, self.uploads, self.generations = {}, {}, {}
        self.lock, self._numbers = threading.Lock(), itertools.count(1)

    def describe(self, name):
        facts = {"kind": "storage#object", "bucket": "bucket", "name": name, "size": str(len(self.objects[name]))}
        times = dict.fromkeys(("timeCreated", "updated"), "2020-01-01T00:00:00.000Z")
        return facts | times | {"generation": str(self.generations[name]), "metageneration": "1"}

    def put(self, name, data):
        self.objects[name], self.generations[name] = data, next(self._numbers)
        return 200, self.describe(name)

    def delete(self, name):
        self.generations.pop(name, None)
        return MISSING if self.objects.pop(name, None) is None else (204, b"")

    def listing(self, prefix="", delimiter="", **_):
        names = sorted(name for name in self.objects if name.startswith(prefix))
        deeper = {name for name in names if delimiter and "/" in name[len(prefix) :]}
        folders = sorted({name[: name.index("/", len(prefix)) + 1] for name in deeper})
        items = [self.describe(name) for name in names if name not in deeper]
        return 200, {"kind": "storage#objects"} | ({"items": items} if items else {}) | {"prefixes": folders}

    def download(self, name, span):
        data, headers = self.objects[name], {"x-goog-generation": self.generations[name]}
        if not span:
            return 200, data, headers
        first, last = span.removeprefix("bytes=").split("-")
        part = range(len(data))[slice(int(first), int(last or len(data)) + 1) if first else slice(-int(last), None)]
        headers["Content-Range"] = f"bytes {part.start}-{part.stop - 1}/{len(data)}"
        return (206, data[part.start : part.stop], headers) if part else (416, b"")

    def upload(self, query, headers, body):
        if "upload_id" in query:
            return self.put(self.uploads.pop(query["upload_id"]), body)  # nothing here needs a second chunk
        if query["uploadType"] == "resumable":
            self.uploads[number := str(next(self._numbers))] = query.get("name") or json.loads(body)["name"]
            return 200, b"", {"Location": f"http://{headers['Host']}/upload/storage/v1/b/bucket/o?upload_id={number}"}
        if query["uploadType"] == "multipart":
            _, facts, data, _ = body.split(b"\n--==0==")
            return self.put(json.loads(facts.split(b"\n\n", 1)[1])["name"], data.split(b"\n\n", 1)[1])
        return self.put(query["name"], body)

    def answer(self, method, url, headers, body):
        """The status, the body and perhaps headers."""
        path, _, query = url.partition("?")
        query = dict(urllib.parse.parse_qsl(query))
        if path.startswith("/batch/"):
            names = map(urllib.parse.unquote, re.findall(r"DELETE /storage/v1/b/bucket/o/(\S+)", body.decode()))
            parts = "".join(f"--part\n\nHTTP/1.1 {self.delete(name)[0]} \n" for name in names)
            return 200, f"{parts}--part--".encode(), {"Content-Type": "multipart/mixed; boundary=part"}
        if not (found := re.fullmatch(r"(/upload|/download)?/storage/v1/b/bucket(/o/?(.*))?", path)):
            return MISSING
        name = urllib.parse.unquote(found[3] or query.get("name", ""))
        generation = str(self.generations.get(name, 0))
        if method != "POST" and found[3] and name not in self.objects:
            return MISSING
        if query.get("ifGenerationMatch", generation) != generation:
            return 412, {"error": {"code": 412, "message": "Precondition Failed"}}
        if query.get("ifGenerationNotMatch") == generation:
            return 304, b""
        if found[1] == "/upload":
            return self.upload(query, headers, body)
        if method == "DELETE":
            return self.delete(name)
        if not name:
            return self.listing(**query) if found[2] else (200, {"kind": "storage#bucket", "name": "bucket"})
        return self.download(name, headers["Range"]) if query.get("alt") == "media" else (200, self.describe(name))

    def names(self, pattern):
        with self.lock:
            return {found[1] for name in self.objects if (found := re.match(pattern, name))}

    def copy_to(self, folder):
        with self.lock:
            for name, data in self.objects.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(data)
        return folder / "run"


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def respond(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with self.server.bucket.lock:
            status, data, *headers = self.server.bucket.answer(self.command, self.path, self.headers, body)
        data = data if isinstance(data, bytes) else json.dumps(data).encode()
        self.send_response(status)
        for name, value in ({"Content-Type": "application/json", "Content-Length": len(data)} | dict(*headers)).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_POST = do_PUT = do_DELETE = respond

    def log_message(self, *_):
        pass


@pytest.fixture
def bucket(monkeypatch, tmp_path):
    """Child processes find the bucket, and no way to any credentials. This process must not open gs:// itself."""
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler, bind_and_activate=False)
    server.bucket, server.request_queue_size = Bucket(), 128
    server.server_bind()
    server.server_activate()
    address = f"127.0.0.1:{server.server_port}"
    for name in [
        name for name in os.environ if re.match(r"GOOGLE_|FSSPEC_|TENSORSTORE_|EPATH_|\w+_PROXY", name.upper())
    ]:
        monkeypatch.delenv(name)
    settings = {
        **dict.fromkeys(("STORAGE_EMULATOR_HOST", "TENSORSTORE_GCS_HTTP_URL"), f"http://{address}"),
        **dict.fromkeys(("GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"), address),
        **dict.fromkeys(("HOME", "CLOUDSDK_CONFIG"), str(tmp_path / "home")),
        **dict.fromkeys(("https_proxy", "grpc_proxy"), f"http://{address}"),  # which refuses: for any client forgotten
        "no_proxy": "127.0.0.1",
        "NO_GCE_CHECK": "true",
        "FSSPEC_GCS_TOKEN": "anon",
        "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",  # it would ask about the bucket over gRPC
        "TENSORSTORE_GCS_HTTP_VERSION": "1.1",
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield server.bucket
    server.shutdown()
    server.server_close()


@pytest.fixture
def python(bucket):
    """Starts a script, or the command, with a lease that runs out quickly."""
    started = []

    def python(script, *arguments):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        started.append(subprocess.Popen([sys.executable, "-c", PRELUDE + script, *arguments], text=True, **pipes))
        return started[-1]

    yield python
    for process in started:
        with process:
            process.kill()


@pytest.fixture
def train(python, corpus):
    return lambda changes, *flags: python(*command(*toy_flags(corpus, changes), f"--workdir={WORKDIR}", *flags)[2:])


def ends_with(process, status):
    output = "".join(process.communicate(timeout=PATIENCE))
    assert process.returncode == status and "Traceback" not in output, output
    return output


def wait_for(text, process):
    """Reads a byte at a time, so that what follows is left for `communicate`."""
    seen = b""
    while text.encode() not in seen:
        seen += (byte := os.read(process.stderr.fileno(), 1))
        assert byte, seen.decode()


def test_a_run_in_a_bucket_stops_resumes_prunes_and_loads(bucket, python, train, corpus, tmp_path):
    changes = {"train.average": 3}
    first = train(changes | {"train.steps": 10**6})
    wait_for("Step 6:", first)
    first.terminate()
    stop = int(re.search(r"Stopped after step (\d+)", ends_with(first, 75))[1])
    assert list(losses(bucket.copy_to(tmp_path / "stopped"))) == [*range(1, stop + 1)]
    assert "run/.lock" not in bucket.objects
    reader = python(READER)
    wait_for("waiting", reader)

    # What kill -9 leaves: a lease that nobody renews, and a checkpoint without its marker.
    bucket.put("run/.lock", b"stale")
    bucket.put(f"run/checkpoints/{stop + 1}/weights/_METADATA", b"{")
    last = changes["train.steps"] = stop // 5 * 5 + 15
    second, on_disk = train(changes), tmp_path / "disk"
    results = run_experiment(toy_config(corpus, changes), on_disk)
    assert f"Resuming after step {stop} " in ends_with(second, 0)
    assert bucket.names(r"run/checkpoints/(\w+)/") == {str(last - 10), str(last - 5), str(last), "average"}
    assert bucket.names(r"run/checkpoints/(\w+)/optimizer") == {str(last - 5), str(last)}
    assert len(bucket.names(r"run/tensorboard/(events.*)")) == 2

    downloaded = bucket.copy_to(tmp_path / "finished")
    assert Run(downloaded).results == results and losses(downloaded) == losses(on_disk)
    assert_close(saved_weights(downloaded), saved_weights(on_disk), atol=0, rtol=0)
    models = aiayn.load(on_disk), aiayn.load(on_disk, average=2)
    printed = [line for line in ends_with(reader, 0).splitlines() if line.startswith("[")]
    assert printed == [f"[{stop}]", *(f"{model.steps} {model.score(['1 2'], ['b c'])}" for model in models)]


def test_two_hosts_share_a_bucket_and_their_lease_refuses_another_run(bucket, train, tmp_path):
    endless = dict.fromkeys(("train.steps", "train.save_every", "train.eval_every", "train.log_every"), 10**6)
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        flags = [f"--coordinator=127.0.0.1:{free.getsockname()[1]}", "--num_processes=2", "--config.mesh.fsdp=2"]
    hosts = [train(endless, *flags, f"--process_id={n}") for n in range(2)]
    wait_for("Model:", hosts[0])
    assert ends_with(train(endless), 1).splitlines()[-1].startswith(f"aiayn: another process is training in {WORKDIR}")
    assert "run/.lock" in bucket.objects
    wait_for("Step 1:", hosts[0])
    for host in hosts:
        host.terminate()
    log, _ = (ends_with(host, 75) for host in hosts)
    (step,) = aiayn.load(bucket.copy_to(tmp_path)).steps
    assert f"Stopped after step {step:,}" in log and "run/.lock" not in bucket.objects
