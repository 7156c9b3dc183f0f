"""Answers together the requests that arrived while the model was busy. None waits for company."""

import queue
import threading
from concurrent.futures import Future

from ofax.predict import Predictor, Question
from ofax.records import Prediction


class Batcher:
    def __init__(self, predictor: Predictor, size: int | None) -> None:
        """Without a size, batches are as large as fit."""
        self._predictor, self._size = predictor, size
        self._waiting: queue.SimpleQueue[tuple[Question, Future[Prediction]]] = queue.SimpleQueue()
        threading.Thread(target=self._work, daemon=True).start()

    def submit(self, question: Question) -> Future[Prediction]:
        future: Future[Prediction] = Future()
        self._waiting.put((question, future))
        return future

    def _work(self) -> None:
        while True:
            taken = [self._waiting.get()]
            while (
                len(taken) < (self._size or self._predictor.batch_size)
                and not self._waiting.empty()
            ):
                taken.append(self._waiting.get())
            taken = [pair for pair in taken if pair[1].set_running_or_notify_cancel()]
            results = self._predictor.answer_each([question for question, _ in taken], self._size)
            for (_, future), result in zip(taken, results, strict=True):
                if isinstance(result, Exception):
                    future.set_exception(result)
                else:
                    future.set_result(result)
