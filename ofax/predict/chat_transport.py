"""Gets one request through to a chat server: waits out what passes, and explains what does not."""

import json
import os
import threading
from collections.abc import Mapping
from typing import Any

import openai

from ofax.common.console import log
from ofax.common.privacy import without_secrets
from ofax.errors import OfaxError

_RETRIES = 8
_FIRST_PAUSE_SECONDS = 0.5
_LONGEST_PAUSE_SECONDS = 32
"""The pauses double, and add up to 95 seconds, which outlasts a quota's minute."""
_TIMEOUTS = (120, 300, 600)
"""In seconds. A server that is only slow gets more time when it is asked again."""
_LISTING_TIMEOUT = 15
_PASSING = (408, 409, 429)
CHECK = "Check OPENAI_BASE_URL, OPENAI_API_KEY and the model's name."


class Rejected(OfaxError):
    """The server finds fault with the request itself."""

    def __init__(self, message: str, said: str) -> None:
        super().__init__(message)
        self.said = said


class _Failure(Exception):
    def __init__(self, status: int, said: str, headers: Mapping[str, str]) -> None:
        self.status = status
        self.said = said
        self.pause = _pause_asked_for(headers) or _FIRST_PAUSE_SECONDS

    @property
    def is_out_of_credit(self) -> bool:
        return self.status == 402 or "insufficient_quota" in self.said

    @property
    def may_pass(self) -> bool:
        return (self.status in _PASSING or self.status >= 500) and not self.is_out_of_credit


def _pause_asked_for(headers: Mapping[str, str]) -> float | None:
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        if headers.get(name, "").replace(".", "", 1).isdecimal():
            return min(float(headers[name]) * unit, _TIMEOUTS[0])
    return None


class Transport:
    def __init__(self, model: str) -> None:
        address = os.environ.get("OPENAI_BASE_URL", "").strip()
        if not address.startswith(("http://", "https://")):
            raise OfaxError(
                f"openai:{model} is asked over the network, and pictures go only to an address "
                "that you set. Set OPENAI_BASE_URL, such as http://127.0.0.1:8000/v1."
            )
        self.address = without_secrets(address)
        self._model = model
        self._key = os.environ.get("OPENAI_API_KEY", "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise OfaxError("OPENAI_API_KEY holds characters that no key has. Set it again.")
        # The library's own retries end within a minute, and miss an error in a reply of status 200.
        self._client = openai.OpenAI(base_url=address, api_key=self._key or "none", max_retries=0)

    def models(self) -> list[Mapping[str, Any]]:
        """Empty if the server does not list them."""
        client = self._client.with_options(max_retries=1, timeout=_LISTING_TIMEOUT)
        try:
            listed = json.loads(client.get("/models", cast_to=bytes))
        except (openai.APIStatusError, ValueError):
            return []
        except openai.APIError as error:
            raise OfaxError(self.complaint(error.message, CHECK)) from None
        models = listed.get("data") if isinstance(listed, dict) else listed
        return [m for m in models if isinstance(m, dict)] if isinstance(models, list) else []

    def send(self, request: Mapping[str, Any], stopped: threading.Event) -> Any:
        """The reply's body. Once `stopped` is set, the request is not made again."""
        failures = 0
        timeouts = list(_TIMEOUTS)
        while not stopped.is_set():
            timeout = timeouts[0]
            try:
                return self._attempt(request, timeout)
            except openai.APITimeoutError:
                if not (timeouts := timeouts[1:]):
                    raise OfaxError(self.complaint("no reply", "Check that server.")) from None
                log.warning(f"{self.address} gave no reply in {timeout} seconds. Asking again.")
            except _Failure as failure:
                if not failure.may_pass or failures == _RETRIES:
                    raise self._explained(failure) from None
                longest = max(failure.pause, _LONGEST_PAUSE_SECONDS)
                stopped.wait(min(failure.pause * 2**failures, longest))
                failures += 1
        raise OfaxError("The job was stopped.")

    def _attempt(self, request: Mapping[str, Any], timeout: float) -> Any:
        model, messages = request["model"], request["messages"]
        try:
            response = self._client.chat.completions.with_raw_response.create(
                model=model, messages=messages, extra_body=request, timeout=timeout
            ).http_response
            body = response.json()
        except openai.APITimeoutError:
            raise
        except openai.APIStatusError as error:
            said = error.message + "".join(
                f" ({each})" for each in (error.code, error.param) if each
            )
            raise _Failure(error.status_code, said, error.response.headers) from None
        except openai.APIConnectionError as error:
            raise _Failure(503, error.message, {}) from None
        except ValueError:
            raise OfaxError(self.complaint("something that is not JSON", CHECK)) from None
        if error_inside := _error_in(body):
            code = error_inside.get("code") if isinstance(error_inside, dict) else None
            status = code if isinstance(code, int) and code >= 400 else 500
            raise _Failure(status, str(error_inside), response.headers)
        return body

    def _explained(self, failure: _Failure) -> OfaxError:
        if failure.is_out_of_credit:
            remedy = "The account's quota is used up. Add credit, and run the same command again."
        elif failure.may_pass:
            remedy = "Try again later, or with a lower --batch-size."
        elif failure.status in (400, 413, 422):
            message = self.complaint(failure.said, "Correct the row, or take it out.")
            return Rejected(message, failure.said)
        else:
            remedy = CHECK
        return OfaxError(self.complaint(failure.said, remedy))

    def complaint(self, said: str, remedy: str) -> str:
        """Some servers repeat a wrong key in their refusal."""
        said = said.replace(self._key, "[the key]") if self._key else said
        return f"Asking {self._model} at {self.address} gave: {said:.500}\n{remedy}"


def _error_in(body: Any) -> Any:
    """A router that has already sent the status 200 can only put its error in the body."""
    match body:
        case {"error": error} if error:
            return error
        case {"choices": [{"error": error}]} if error:
            return error
        case {"choices": [{"finish_reason": "error"}]}:
            return "The reply ended in an error."
    return None
