"""A server of OpenAI's protocol whose replies a test decides, on loopback."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def completion(text, tokens=None):
    content = [{"token": t, "logprob": p, "top_logprobs": []} for t, p in tokens or ()]
    choice = {
        "index": 0,
        "message": {"role": "assistant", "content": text},
        "finish_reason": "stop",
        "logprobs": {"content": content} if tokens else None,
    }
    return 200, {"id": "1", "object": "chat.completion", "created": 0, "choices": [choice]}


def refusal(status, message):
    return status, {"error": {"message": message}}


def question_in(request):
    return request["messages"][0]["content"][-1]["text"]


@contextmanager
def chat_server(reply, monkeypatch, models=None):
    """`reply` gets each request, and gives a status and a body. Yields the list of requests."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def send(self, status, body):
            data = json.dumps(body).encode()
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(data)))
            self.send_header("Retry-After-Ms", "5")
            self.end_headers()
            self.wfile.write(data)

        def do_GET(self):
            self.send(*((200, models) if models else refusal(404, "No such route.")))

        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            requests.append(request)
            answer = reply(request)
            with suppress(ConnectionError):  # A client may have given up.
                self.send(*answer)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", f"http://127.0.0.1:{server.server_port}/v1")
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield requests
        finally:
            server.shutdown()
