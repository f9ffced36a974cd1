"""Servers in processes of their own, and plain HTTP to them."""

import contextlib
import itertools
import json
import os
import re
import signal
import socket
import ssl
import subprocess
import threading
import urllib.error
import urllib.request
from pathlib import Path

import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

from draftwood.launch.serve.address import listen
from draftwood.launch.serve.in_process import server_for
from tests.support.engines import processes_of, wait_until

ROOT = Path(__file__).parents[2]
_WORKER = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
_PORTS = itertools.count(20_000 + 1000 * _WORKER + os.getpid() % 900)


def free_port():
    """Not one of those that the kernel hands out, which another process might get before this one is bound."""
    for port in _PORTS:
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


@contextlib.contextmanager
def running(command, log, sign, **options):
    """A process whose log has shown the sign. It ends with all that it started."""
    with log.open("w") as file:
        process = subprocess.Popen(list(map(str, command)), stdout=file, stderr=file, start_new_session=True, **options)
    try:
        wait_until(lambda: sign in log.read_text() or process.poll() is not None, seconds=240)
        assert process.poll() is None, log.read_text()
        yield process
    finally:
        family = psutil.Process(process.pid).children(recursive=True) if process.poll() is None else []
        process.send_signal(signal.SIGKILL)
        signal_all(family, signal.SIGKILL)
        process.wait()


def signal_all(processes, number):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


@contextlib.contextmanager
def suspended(process):
    process.suspend()
    try:
        yield
    finally:
        signal_all([process], signal.SIGCONT)


def rank_of(server):
    """The process of its first rank."""
    return psutil.Process(processes_of(server.stats())[0]["pid"])


def is_retried(error):
    """Whether clients take this error of OpenAI's library for a passing one. Within a stream it has no status."""
    if isinstance(error, openai.APIStatusError):
        return error.status_code in (429, 503)
    return isinstance(error, openai.APIConnectionError) or getattr(error, "type", None) == "server_error"


class Server:
    def __init__(self, port, key=None, certificate=None):
        self.port, self.url, self.key = port, f"{'https' if certificate else 'http'}://127.0.0.1:{port}", key
        self._tls = certificate and ssl.create_default_context(cafile=certificate)
        http = certificate and openai.DefaultHttpxClient(verify=self._tls)
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=key or "none", max_retries=0, http_client=http)

    def send(self, path, body=None, key=...):
        """The status and the text of the answer."""
        data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        key = self.key if key is ... else key
        request = urllib.request.Request(self.url + path, data, {"Authorization": f"Bearer {key}"} if key else {})
        try:
            with urllib.request.urlopen(request, timeout=300, context=self._tls) as response:
                return response.status, response.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()

    def json(self, path, body=None):
        status, text = self.send(path, body)
        assert status == 200, text
        return json.loads(text)

    def events(self, path, body):
        status, text = self.send(path, body | {"stream": True})
        *events, last = [event.removeprefix("data: ") for event in text.strip().split("\n\n")]
        assert (status, last) == (200, "[DONE]"), text
        return [json.loads(event) for event in events]

    def open(self, path, body):
        """A request whose answer nobody reads. Closing the socket disconnects."""
        data, connection = json.dumps(body).encode(), socket.create_connection(("127.0.0.1", self.port))
        head = f"POST {path} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {self.key}\r\nContent-Length: {len(data)}"
        connection.sendall(f"{head}\r\n\r\n".encode() + data)
        return connection

    def stats(self):
        return self.json("/stats")

    def samples(self):
        return samples_in(self.send("/metrics")[1])


@contextlib.contextmanager
def serving(engine):
    """On a thread of this process."""
    with listen("127.0.0.1", 0) as listener:
        uvicorn = server_for(engine)
        (thread := threading.Thread(target=uvicorn.run, args=([listener],))).start()
        try:
            yield Server(listener.getsockname()[1])
        finally:
            uvicorn.should_exit = True
            thread.join()


def samples_in(text):
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


def total(samples, name, **labels):
    found = [s.value for s in samples if s.name == f"draftwood_{name}" and labels.items() <= s.labels.items()]
    assert found, name
    return sum(found)


def examples_in(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
