"""A client of Search-R1's retrieval server."""

import json
import time
from collections import deque
from concurrent.futures import FIRST_COMPLETED, Future, wait
from hashlib import sha256
from http.client import HTTPException
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import Request, urlopen

from filelock import FileLock
from huggingface_hub import cached_assets_path

from trl_ext.errors import InputError, ServiceDown, require_number
from trl_ext.threads import Worker
from trl_ext.tools.corpus import Passage, passages_in
from trl_ext.tools.search import Search

_PAUSES = (0.0, 0.5, 1.0, 2.0)  # seconds before each attempt
_BUSY = (429, 502, 503, 504)
_PLAIN_QUERY = "history"
_RECHECK_SECONDS = 3.0

type _Waiting = tuple[str, Future[list[Passage]]]


class BadReply(RuntimeError):
    """The server works, but failed on this query."""


class SearchServer(Search):
    """Asks a retrieval server, and raises `ServiceDown` if it stays down.

    Search-R1's server has no lock, and FAISS on a GPU is not thread-safe. So the queries that are waiting go in one
    request, and processes take turns, by a lock file in the Hugging Face cache.

    Args:
        url: The endpoint. `/retrieve` is added to an address without a path.
        timeout: The seconds that one attempt waits for the server.
    """

    def __init__(self, url: str, k: int = 3, timeout: float = 30.0) -> None:
        super().__init__(k)
        require_number("timeout", timeout, least=0.001)
        try:
            parts = urlsplit(str(url))
            valid = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
        except ValueError:
            valid = False
        if not valid:
            raise InputError(f"`url` is {url!r}, but must be an address such as http://HOST:PORT/retrieve.")
        if parts.username is not None:
            raise InputError("`url` holds a user name or password, which this client cannot send. Remove it.")
        self.url = parts._replace(path=parts.path if parts.path.strip("/") else "/retrieve").geturl()
        self.timeout = timeout
        self._outage: str | None = None
        self._waiting: deque[_Waiting] = deque()
        self._sender = Worker()
        address = sha256(parts.netloc.encode()).hexdigest()[:16]
        self._lock = FileLock(cached_assets_path("trl_ext", "search") / f"{address}.lock", poll_interval=0.01)

    def _find(self, query: str) -> list[Passage]:
        found: Future[list[Passage]] = Future()
        self._waiting.append((query, found))
        sent = self._sender.submit(self._send_waiting)
        wait([found, sent], return_when=FIRST_COMPLETED)
        if not found.done():
            raise ServiceDown(f"Cannot use the lock file {self._lock.lock_file}: {sent.exception()}")
        return found.result()

    def _send_waiting(self) -> None:
        if self._waiting:
            with self._lock:  # first, so that queries gather while another process has its turn
                self._answer([self._waiting.popleft() for _ in range(len(self._waiting))])

    def _answer(self, batch: list[_Waiting]) -> None:
        try:
            results = self._ask_patiently([query for query, _ in batch])
        except Exception as error:
            if isinstance(error, BadReply) and len(batch) > 1:  # one bad query must not fail the others
                self._answer(batch[: len(batch) // 2])
                self._answer(batch[len(batch) // 2 :])
            else:
                for _, found in batch:
                    found.set_exception(error)
        else:
            for (_, found), passages in zip(batch, results, strict=True):
                found.set_result(passages)

    def _ask_patiently(self, queries: list[str]) -> list[list[Passage]]:
        # A caller with a time limit may have left before the retries ended, so the next one is told promptly.
        if (outage := self._outage) and not self._works(min(self.timeout, _RECHECK_SECONDS)):
            raise ServiceDown(outage)
        self._outage = None

        cause: Exception
        for attempt, pause in enumerate(_PAUSES, 1):
            time.sleep(pause)
            try:
                return self._ask(queries, self.timeout)
            except (BadReply, OSError, HTTPException) as error:
                cause = error
            # A plain query tells a failure of this query from a wrong path or a server that fails on everything.
            if (isinstance(cause, BadReply) or attempt == len(_PAUSES)) and self._works(self.timeout):
                raise BadReply(f"The search failed: {cause}") from cause
        self._outage = outage = (
            f"The search server at {self.url} failed {len(_PAUSES)} times running: {cause}. "
            "Check the address, and that the server is running."
        )
        raise ServiceDown(outage) from cause

    def _works(self, timeout: float) -> bool:
        try:
            self._ask([_PLAIN_QUERY], timeout)
        except BadReply, OSError, HTTPException:
            return False
        return True

    def _ask(self, queries: list[str], timeout: float) -> list[list[Passage]]:
        body = json.dumps({"queries": queries, "topk": self.k, "return_scores": True}).encode()
        try:
            with urlopen(Request(self.url, body, {"Content-Type": "application/json"}), timeout=timeout) as response:
                reply = response.read()
        except HTTPError as error:
            error.close()
            if error.code in _BUSY:
                raise
            raise BadReply(str(error)) from error
        try:
            answered = zip(queries, json.loads(reply)["result"], strict=True)
            return [[each for hit in hits for each in passages_in(hit["document"])][: self.k] for _, hits in answered]
        except (KeyError, TypeError, ValueError) as error:
            raise BadReply(f"the reply is not in Search-R1's format: {reply[:100]!r}") from error
