"""Answers together the requests that arrived while the model was busy. None waits for company."""

import queue
import threading
from concurrent.futures import Future

from ofax.predict import Predictor, Question
from ofax.records import Prediction

_Request = tuple[Question, Future[Prediction]]


class Batcher:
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
            taken = [self._waiting.get()]
            while len(taken) < self._size and not self._waiting.empty():
                taken.append(self._waiting.get())
            self._answer([pair for pair in taken if pair[1].set_running_or_notify_cancel()])

    def _answer(self, requests: list[_Request]) -> None:
        questions = [question for question, _ in requests]
        results: list[Prediction | Exception]
        try:
            results = self._predictor.answer_each(questions, self._size)
        except Exception as error:  # If this thread ended, every later request would hang.
            results = [error] * len(requests)
        for (_, future), result in zip(requests, results, strict=True):
            if isinstance(result, Exception):
                future.set_exception(result)
            else:
                future.set_result(result)
