"""`SearchServer` against a loopback server with Search-R1's protocol."""

import json
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from trl_ext.errors import InputError, ServiceDown
from trl_ext.tools import search_server
from trl_ext.tools.search import NO_RESULTS
from trl_ext.tools.search_server import BadReply, SearchServer


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request)
        queries, ranks = request["queries"], range(request["topk"])
        hits = [[{"document": {"id": i, "contents": f'"T{i}"\n{q}'}, "score": 1.0} for i in ranks] for q in queries]
        if self.server.searching.acquire(blocking=False):
            time.sleep(self.server.search_seconds)
            self.server.searching.release()
        else:
            self.server.overlaps += 1
        fault = next(filter(None, map(self.server.fault, queries)), None) if self.path == "/retrieve" else 404
        if fault != "hang up":
            self.send_response(fault if isinstance(fault, int) else 200)
            self.end_headers()
            self.wfile.write(fault if isinstance(fault, bytes) else json.dumps({"result": hits}).encode())

    def log_message(self, *args):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 256
    searching, search_seconds, overlaps = threading.Lock(), 0, 0


@pytest.fixture(autouse=True)
def _no_waiting(monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", tmp_path)
    monkeypatch.setenv("HF_ASSETS_CACHE", str(tmp_path))
    monkeypatch.setattr(search_server, "_PAUSES", (0, 0, 0, 0))
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def server():
    with Server(("127.0.0.1", 0), Handler) as server:
        server.url, server.requests, server.fault = f"http://127.0.0.1:{server.server_port}", [], lambda query: None
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_the_protocol(server):
    search = SearchServer(server.url, k=2)
    assert search(" é\nb") == search("é b") == "Doc 1 (Title: T0) é b\nDoc 2 (Title: T1) é b"
    assert search("") == NO_RESULTS
    assert server.requests == [{"queries": ["é b"], "topk": 2, "return_scores": True}]
    server.fault = lambda query: b'{"result": [[]]}'
    assert search("rare") == NO_RESULTS


def test_waiting_queries_go_in_one_request_with_one_in_flight(server):
    server.search_seconds = 0.2
    queries = [f"q{i % 16}" for i in range(128)]
    with ThreadPoolExecutor(128) as pool:
        results = list(pool.map(SearchServer(server.url + "/retrieve", k=1), queries))
    assert results == [f"Doc 1 (Title: T0) {query}" for query in queries]
    assert sorted(query for request in server.requests for query in request["queries"]) == sorted({*queries})
    assert (server.overlaps, len(server.requests) < 16) == (0, True)


CLIENT = """
import sys
from concurrent.futures import ThreadPoolExecutor
from trl_ext.tools.search_server import SearchServer
search, queries = SearchServer(sys.argv[1], k=1), [f"other {i}" for i in range(8)]
assert list(ThreadPoolExecutor(2).map(search, queries)) == [f"Doc 1 (Title: T0) {query}" for query in queries]
"""


def test_processes_take_turns(server):
    server.search_seconds, search, asked = 0.05, SearchServer(server.url, k=1), 0
    with subprocess.Popen([sys.executable, "-c", CLIENT, server.url]) as other:
        while other.poll() is None:
            asked += 1
            assert search(f"mine {asked}") == f"Doc 1 (Title: T0) mine {asked}"
            time.sleep(0.02)
    assert (other.returncode, server.overlaps) == (0, 0)


def test_a_bad_query_does_not_fail_those_sent_with_it(server):
    server.search_seconds, server.fault = 0.05, lambda query: 500 if query == "q5" else None
    search = SearchServer(server.url, k=1)
    with ThreadPoolExecutor(8) as pool:
        results = [pool.submit(search, f"q{i}") for i in range(8)]
    assert isinstance(results.pop(5).exception(), BadReply)
    assert [result.result()[-2:] for result in results] == [f"q{i}" for i in range(8) if i != 5]


def test_no_error_shows_a_key_in_the_address(server):
    with pytest.raises(ServiceDown, match=r"/search\?api_key=\*\*\* failed"):
        SearchServer(server.url + "/search?api_key=canary")("a")
    with pytest.raises(InputError, match="holds a user name or password"):
        SearchServer(server.url.replace("//", "//me:canary@"))


def test_a_short_outage_is_waited_out(server):
    faults = iter([503, "hang up", 429, None])
    server.fault = lambda query: next(faults)
    assert SearchServer(server.url, k=1)("a") == "Doc 1 (Title: T0) a"


@pytest.mark.parametrize("fault", [500, 422, b"<html>", b'{"result": []}', b'{"result": [[3]]}', "hang up"])
def test_one_bad_query_is_an_ordinary_error(server, fault):
    server.fault = lambda query: fault if query == "bad" else None
    search = SearchServer(server.url)
    with pytest.raises(BadReply):
        search("bad")
    assert "good" in search("good")


@pytest.mark.parametrize(("fault", "cause"), [(500, "500"), (503, "503"), (b"<html>", "format"), ("hang up", "closed")])
def test_a_server_that_fails_on_everything_is_down_until_it_returns(server, fault, cause):
    server.fault = lambda query: fault
    search = SearchServer(server.url)
    with pytest.raises(ServiceDown, match=f"running: .*{cause}"):
        search("a")
    server.requests.clear()
    with pytest.raises(ServiceDown):
        search("b")
    assert len(server.requests) == 1
    server.fault = lambda query: None
    assert "T0" in search("a")


def test_a_wrong_path_is_down(server):
    with pytest.raises(ServiceDown, match="HTTP Error 404"):
        SearchServer(server.url + "/search")("a")


@pytest.mark.parametrize(("listens", "cause"), [(False, "refused"), (True, "timed out")])
def test_a_silent_port_is_down(listens, cause):
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        if listens:
            port.listen()
        with pytest.raises(ServiceDown, match=cause):
            SearchServer(f"http://127.0.0.1:{port.getsockname()[1]}", timeout=0.05)("a")


@pytest.mark.parametrize("url", ["", None, "host:8000", "file:///corpus", "http://host:port"])
def test_a_bad_address_is_refused_without_a_request(url):
    with pytest.raises(InputError, match="`url`"):
        SearchServer(url)
