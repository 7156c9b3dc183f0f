"""Answers together the requests that arrived while the model was busy. None waits for company."""

import queue
import threading
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress

from ofax.predict import Predictor, Question
from ofax.records import Prediction

_Request = tuple[Question, Future[Prediction]]


class Batcher:
    """A request whose future is cancelled before its batch starts is never computed."""

    def __init__(self, predictor: Predictor, size: int) -> None:
        self._predictor = predictor
        self._size = size
        self._waiting: queue.SimpleQueue[_Request] = queue.SimpleQueue()
        threading.Thread(target=self._work, daemon=True).start()

    def submit(self, question: Question) -> Future[Prediction]:
        future: Future[Prediction] = Future()
        self._waiting.put((question, future))
        return future

    def _work(self) -> None:
        while True:
            self._answer_narrowest_first(self._take())

    def _take(self) -> list[_Request]:
        taken = [self._waiting.get()]
        while len(taken) < self._size and not self._waiting.empty():
            taken.append(self._waiting.get())
        return taken

    def _answer_narrowest_first(self, requests: list[_Request]) -> None:
        """So a plain question does not wait for a neighbour with a hundred choices."""
        try:
            for width in sorted({question.width for question, _ in requests}):
                self._answer([request for request in requests if request[0].width == width])
        except Exception as error:  # If this thread ended, every later request would hang.
            for _, future in requests:
                with suppress(InvalidStateError):  # It has its answer, or was cancelled.
                    future.set_exception(error)

    def _answer(self, requests: list[_Request]) -> None:
        wanted = [request for request in requests if request[1].set_running_or_notify_cancel()]
        results = self._predictor.answer_each([question for question, _ in wanted], self._size)
        for (_, future), result in zip(wanted, results, strict=True):
            if isinstance(result, Exception):
                future.set_exception(result)
            else:
                future.set_result(result)
