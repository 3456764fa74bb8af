"""An HTTP server whose connections have deadlines. uvicorn alone waits forever for half a request."""

import asyncio
from http import HTTPStatus
from typing import Any

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from retrieval_service.calls import MAX_HEAD_BYTES, TRANSFER_SECONDS


def http_server(api: Any) -> uvicorn.Server:
    config = uvicorn.Config(
        api, http=TimedConnection, ws="none", timeout_keep_alive=120, log_config=None, access_log=False
    )
    return uvicorn.Server(config)


class TimedConnection(HttpToolsProtocol):
    """Gives a client `seconds` to send a whole request, and as long again to take an answer."""

    seconds: float = TRANSFER_SECONDS
    _receiving: asyncio.TimerHandle | None = None
    _sending: asyncio.TimerHandle | None = None
    _head_bytes: int | None = None  # None unless a request's head is arriving

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._time_request(True)

    def connection_lost(self, exc: Exception | None) -> None:
        self._time_request(False)
        self._time_answer(False)
        super().connection_lost(exc)

    def data_received(self, data: bytes | memoryview) -> None:
        super().data_received(data)
        if self._head_bytes is not None:
            self._head_bytes += len(data)
            if self._head_bytes > MAX_HEAD_BYTES:
                self._refuse(HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE)
        answering = self.cycle and not (self.cycle.more_body or self.cycle.response_complete)
        if answering or not self._receiving:
            self._time_request(not answering)

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._head_bytes = 0
        self._time_request(True)

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        super().on_headers_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._time_answer(True)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._time_answer(False)

    def _time_request(self, running: bool) -> None:
        if self._receiving:
            self._receiving.cancel()
        late = HTTPStatus.REQUEST_TIMEOUT
        self._receiving = self.loop.call_later(self.seconds, self._refuse, late) if running else None

    def _time_answer(self, running: bool) -> None:
        if self._sending:
            self._sending.cancel()
        self._sending = self.loop.call_later(self.seconds, self.transport.abort) if running else None

    def _refuse(self, status: HTTPStatus) -> None:
        if not self.transport.is_closing():
            head = (
                f"HTTP/1.1 {status.value} {status.phrase}\r\ncontent-length: 0\r\nconnection: close\r\n\r\n"
            )
            self.transport.write(head.encode())
            self.transport.close()
