import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

import deepcontrol
from tests.evaluation.scripted import CORPUS, QUESTIONS, TOWNS, reader, write_rows
from tests.support import make_retriever


@pytest.fixture(scope="session")
def index(tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpus")
    make_retriever(folder, CORPUS)
    return f"retrieval.index={folder / 'index'}"


@pytest.fixture
def questions(tmp_path):
    return write_rows(tmp_path / "towns.jsonl", QUESTIONS)


@pytest.fixture
def endpoint(monkeypatch):
    """A chat endpoint on loopback. `write` maps the messages to a text, an HTTP status, or both a
    status and a body."""
    monkeypatch.setattr("actors.endpoint_client.RETRIES", 0)
    state = SimpleNamespace(write=reader, requests=[], keys=set())

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            state.requests.append(request)
            state.keys.add(self.headers["Authorization"])
            result = state.write([message["content"] for message in request["messages"]])
            failed = isinstance(result, int)
            body = {"error": "overloaded"} if failed else {"choices": [{"message": {"content": result}}]}
            status, body = result if isinstance(result, tuple) else (result if failed else 200, body)
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *arguments):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        state.url = f"http://127.0.0.1:{server.server_port}/v1"
        yield state
        server.shutdown()


@pytest.fixture
def evaluated(endpoint, tmp_path):
    def run(name, known, rows=QUESTIONS, training=None):
        """An evaluation of a model that knows these people."""
        endpoint.write = lambda m: "<answer>{}</answer>".format(
            next((TOWNS[n] for n in known if n in m[0]), "?")
        )
        file, out = write_rows(tmp_path / "files" / name / "q.jsonl", rows), tmp_path / name
        evaluation = deepcontrol.evaluate(
            "m", [file], ["protocol.kind=direct"], out=out, endpoint=endpoint.url
        )
        evaluation.summary.write_text(json.dumps(evaluation.results | {"training": training}))
        return str(out)

    return run
