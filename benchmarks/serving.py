"""`ofax serve` under 20 clients at once, beside one. It takes the model that `make demo` leaves."""

import base64
import http.client
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.turns import line
from ofax.errors import OfaxError

CLIENTS = 20
_QUESTIONS = ("What colour is the shape?", "What shape is this?")


def _seconds_each(port: int, bodies: list[str], clients: int) -> float:
    def client(own: list[str]) -> None:
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=120)
        for body in own:
            connection.request(
                "POST", "/predict", body.encode(), {"Content-Type": "application/json"}
            )
            if "explanation" not in (reply := json.load(connection.getresponse())):
                raise OfaxError(f"The server said {reply}.")

    began = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(client, (bodies[start::clients] for start in range(clients))))
    return (time.perf_counter() - began) / len(bodies)


def compare(repeats: int) -> Iterator[dict[str, Any]]:
    demo = Path(os.environ.get("OFAX_DEMO", "runs/demo"))
    if not (pictures := sorted(demo.glob("source/vqax/images/*"))[-400:]):
        raise OfaxError(f"There is no {demo}. Run `make demo`, or name its folder in OFAX_DEMO.")
    bodies = [
        json.dumps(
            {
                "task": "vqax",
                "text": _QUESTIONS[n % 2],
                "image": base64.b64encode(p.read_bytes()).decode(),
            }
        )
        for n, p in enumerate(pictures)
    ]
    command = [str(Path(sys.executable).with_name("ofax")), "serve", f"--model={demo}", "--port=0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            port = int(server.stdout.readline().rpartition(":")[2])
            turns = [
                (_seconds_each(port, bodies, CLIENTS), _seconds_each(port, bodies[:100], 1))
                for _ in range(1 + repeats)
            ]
        finally:
            server.terminate()
    many, one = ([1000 * turn[side] for turn in turns[1:]] for side in (0, 1))
    yield line(f"{CLIENTS} clients (against one)", "ms per answer", many, one)
