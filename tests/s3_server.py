"""A real S3 server (SeaweedFS) on loopback, behind a relay that can cut it off.

with s3_server() as s3:             # skips the test where `weed` is not on PATH
    Folder(s3.url("run")).write("a", b"...")
    with s3.outage(after_bytes=100_000):
        ...

While it runs, this process's environment points to it, and so child processes find it too.
"""

import json
import os
import re
import secrets
import select
import shutil
import socket
import socketserver
import subprocess
import tempfile
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

import pytest

HOST = "127.0.0.1"
BUCKET = "xyzflow"


class _Connection(socketserver.BaseRequestHandler):
    def handle(self):
        with suppress(OSError), socket.create_connection((HOST, self.server.upstream)) as upstream:
            for end in (self.request, upstream):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while True:
                for source in select.select([self.request, upstream], [], [])[0]:
                    data = source.recv(2**16)
                    if not data or (source is self.request and not self.server.admits(len(data))):
                        return
                    if source is self.request and (answer := self.server.own_answer(data)):
                        self.request.sendall(answer)
                        return
                    (upstream if source is self.request else self.request).sendall(data)


class S3Server(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 128

    def __init__(self, upstream, key, secret):
        super().__init__((HOST, 0), _Connection)
        self.upstream, self.secret = upstream, secret
        self.cut = threading.Event()  # set once an outage has broken a request
        self.requests = []  # the first line of each
        self._allowance = self._refusal = None
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://{HOST}:{self.server_address[1]}",
            "AWS_ACCESS_KEY_ID": key,
            "AWS_SECRET_ACCESS_KEY": secret,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_MAX_ATTEMPTS": "1",  # so that it is XYZFlow's retrying that gets tested
            "NO_PROXY": HOST,
            "no_proxy": HOST,
        }

    def url(self, name=None):
        return f"s3://{BUCKET}/{name or secrets.token_hex(4)}"

    def admits(self, size):
        if self._allowance is not None:
            self._allowance -= size
            if self._allowance < 0:
                self.cut.set()
                return False
        return True

    def own_answer(self, data):
        if not (line := re.match(rb"(GET|HEAD|PUT|POST|DELETE) \S+", data)):
            return None
        self.requests.append(line[0].decode())
        if self._refusal and re.search(self._refusal[0], line[0].decode()):
            body = f"<Error><Code>{self._refusal[1]}</Code><Message>Refused</Message></Error>"
            head = f"HTTP/1.1 400 Bad Request\r\nConnection: close\r\nContent-Length: {len(body)}"
            return f"{head}\r\n\r\n{body}".encode()
        return None

    @contextmanager
    def refusing(self, pattern, code):
        """Answer 400, with this error code, to the requests whose first line matches."""
        self._refusal = pattern, code
        try:
            yield
        finally:
            self._refusal = None

    @contextmanager
    def outage(self, after_bytes=0):
        """Break every connection, once clients have sent this much more, until the block ends."""
        self.cut.clear()
        self._allowance = after_bytes
        try:
            yield
        finally:
            self._allowance = None


def _free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server((HOST, 0))).getsockname()[1] for _ in range(count)]


def _wait_until_writable(process, port, log):
    import botocore.session
    from botocore.exceptions import BotoCoreError, ClientError

    client = botocore.session.get_session().create_client("s3", endpoint_url=f"http://{HOST}:{port}")
    deadline = time.monotonic() + 90
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(BotoCoreError, ClientError):
            client.create_bucket(Bucket=BUCKET)
        with suppress(BotoCoreError, ClientError):
            for _ in range(2):  # its first volume starts a warm-up of 15 s, which holds up the second write
                client.put_object(Bucket=BUCKET, Key="ready", Body=bytes(4096))
            return
        time.sleep(0.2)
    raise RuntimeError(f"SeaweedFS did not start:\n{log.read_text()[-3000:]}")


@contextmanager
def s3_server():
    if not shutil.which("weed"):
        pytest.skip("needs SeaweedFS's `weed` on PATH (conda-forge: seaweedfs)")
    s3fs = pytest.importorskip("s3fs")
    names = [f"{service}.port{kind}" for service in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
    ports = dict(zip(names, _free_ports(len(names)), strict=True))
    key, secret = secrets.token_hex(8), secrets.token_hex(16)
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="weed-")))
        identity = {"name": "test", "credentials": [{"accessKey": key, "secretKey": secret}], "actions": ["Admin"]}
        (home / "s3.json").write_text(json.dumps({"identities": [identity]}))
        options = {
            **ports,
            "dir": home,
            "ip": HOST,
            "ip.bind": HOST,
            "master.telemetry": "false",
            "master.peers": "none",  # no election to wait for
            "master.volumeSizeLimitMB": 256,
            "volume.max": 64,
            "s3": "true",
            "s3.config": home / "s3.json",
            "s3.port.iceberg": 0,
            "s3.localSocket": home / "s3.sock",
            "filer.localSocket": home / "filer.sock",
        }
        command = ["weed", "server", *(f"-{name}={value}" for name, value in options.items())]
        log = stack.enter_context((home / "log").open("w"))
        for port in ports.values():  # it also listens on sockets in /tmp, which a kill leaves behind
            stack.callback(lambda port=port: [path.unlink() for path in Path("/tmp").glob(f"seaweedfs-*-{port}.sock")])
        process = subprocess.Popen(command, cwd=home, stdout=log, stderr=log, env={"PATH": os.environ["PATH"]})
        stack.callback(process.wait)
        stack.callback(process.kill)
        server = stack.enter_context(S3Server(ports["s3.port"], key, secret))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        stack.callback(server.shutdown)
        stack.enter_context(patch.dict(os.environ, server.environment))
        for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN", "AWS_ENDPOINT_URL_S3", "FSSPEC_S3_ENDPOINT_URL"):
            os.environ.pop(name, None)
        s3fs.S3FileSystem.clear_instance_cache()  # a client reads the environment once
        stack.callback(s3fs.S3FileSystem.clear_instance_cache)
        _wait_until_writable(process, ports["s3.port"], home / "log")
        yield server
