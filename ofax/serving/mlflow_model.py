"""The model as MLflow serves it. MLflow stores this file, and runs it to load a version.

`ofax.tracking.registry` has its signature.
"""

import json
from typing import Any

import mlflow
import pandas as pd
from mlflow.exceptions import MlflowException

from ofax.common.doors import without_flags
from ofax.errors import OfaxError
from ofax.predict import Predictor
from ofax.readers.fields.cells import plain_value
from ofax.records import SAID, SAID_COLUMNS
from ofax.request import default_parameters, question_of, request_row


class OfaxModel(mlflow.pyfunc.PythonModel):
    def load_context(self, context: Any) -> None:
        self.predictor = Predictor.load(context.artifacts["model"])

    def predict(self, context: Any, model_input: pd.DataFrame, params: Any = None) -> Any:
        usual = default_parameters(self.predictor.decoding)
        settings = {name: value for name, value in (params or {}).items() if value != usual[name]}
        batch_size = settings.pop("batch_size", None)
        prompter = self.predictor.prompter
        reader = prompter.reader()
        questions = []
        for number, cells in enumerate(model_input.to_dict("records"), 1):
            given = {name: plain_value(cell) for name, cell in cells.items()}
            try:
                row = request_row(given | settings, reader)
                questions.append(question_of(row, prompter, self.predictor.decoding))
            except OfaxError as error:
                raise _refusal(number, error) from None
        rows = []
        for number, said in enumerate(self.predictor.answer_each(questions, batch_size), 1):
            if isinstance(said, Exception):
                raise _refusal(number, said) if isinstance(said, OfaxError) else said
            rows.append([_cell(getattr(said, name), SAID[name]) for name in SAID_COLUMNS])
        return pd.DataFrame(rows, columns=list(SAID_COLUMNS))


def _cell(value: Any, kind: type) -> Any:
    """A column has one type and no gaps. What is no number or flag is a text."""
    if kind in (str, bool, int, float):
        return value or kind()
    return "" if value is None else json.dumps(value)


def _refusal(number: int, error: Exception) -> Exception:
    problem = without_flags(str(error)).removeprefix("The request: ")
    return MlflowException.invalid_parameter_value(f"Row {number}: {problem}")


mlflow.models.set_model(OfaxModel())
