"""The model as MLflow serves it. MLflow stores this file, and runs it to load a version.

In: the columns task, text and image (base64), and optionally choices and boxes (JSON).
Out: answer and explanation.
"""

from typing import Any

import mlflow
import pandas as pd
from mlflow.exceptions import MlflowException

from ofax.errors import OfaxError
from ofax.predict import Predictor
from ofax.request import parse_request


class OfaxModel(mlflow.pyfunc.PythonModel):
    def load_context(self, context: Any) -> None:
        self.predictor = Predictor.load(context.artifacts["model"])

    def predict(self, context: Any, model_input: pd.DataFrame, params: Any = None) -> Any:
        said = []  # One by one, so that an answer does not depend on the rest of the request.
        for number, row in enumerate(model_input.to_dict("records"), 1):
            given = {name: value for name, value in row.items() if isinstance(value, str | bytes)}
            try:
                said.append(self.predictor.answer(parse_request(given)))
            except OfaxError as error:
                raise MlflowException.invalid_parameter_value(f"Row {number}: {error}") from None
        return pd.DataFrame(
            [(p.answer, p.explanation) for p in said], columns=["answer", "explanation"]
        )


mlflow.models.set_model(OfaxModel())
