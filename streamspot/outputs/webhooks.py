"""Posts hits and status changes to a URL as JSON."""

import email.utils
import hmac
import time
from datetime import UTC
from typing import override

import httpx2

from streamspot.journal.outbox import Cursor
from streamspot.messages import Message, Status, encode_message
from streamspot.outputs.delivery import (
    AmbiguousDeliveryError,
    CursorOutput,
    DeliveryError,
    PermanentDeliveryError,
)
from streamspot.settings import WebhookSettings, read_secret
from streamspot.util.http import HttpClient
from streamspot.util.net import describe_error

_MAX_RETRY_AFTER_S = 3600.0
_REJECTION_STATUSES = (400, 409, 413, 415, 422)  # these concern the content of one request
_UNAVAILABLE_STATUSES = (408, 425, 429, 502, 503, 504)


def create_webhook_client(settings: WebhookSettings) -> httpx2.Client:
    if settings.secret:
        read_secret(settings.secret)  # report a missing secret now, not at the first alarm
    return HttpClient(settings.ca_file, timeout_s=settings.timeout_s)


def post_message(client: httpx2.Client, settings: WebhookSettings, body: bytes) -> None:
    """Post `body` once, signed if `settings` have a secret. Raise DeliveryError on failure."""
    headers = {"Content-Type": "application/json"}
    if settings.secret is not None:
        timestamp = int(time.time())
        key = read_secret(settings.secret).encode()
        signature = hmac.digest(key, f"{timestamp}.".encode() + body, "sha256")
        headers["Streamspot-Signature"] = f"t={timestamp},v1={signature.hex()}"
    try:
        # The response body is never read, so its size does not matter.
        with client.stream("POST", settings.url, content=body, headers=headers) as response:
            response.raise_for_status()
    except httpx2.HTTPStatusError as error:
        raise _translate_response(error.response) from None
    except (httpx2.HTTPError, httpx2.InvalidURL) as error:
        raise DeliveryError(describe_error(error)) from None


def parse_retry_after(header: str) -> float:
    """Return the delay in a Retry-After `header` of seconds or an HTTP date, or 0 if invalid."""
    try:
        if header.replace(".", "", 1).isdecimal():
            delay_s = float(header)
        else:
            date = email.utils.parsedate_to_datetime(header)
            delay_s = date.replace(tzinfo=date.tzinfo or UTC).timestamp() - time.time()
    except ValueError, OverflowError:
        return 0.0
    return min(max(delay_s, 0.0), _MAX_RETRY_AFTER_S)


def _translate_response(response: httpx2.Response) -> DeliveryError:
    description = f"the server returned HTTP status {response.status_code}"
    retry_after_s = parse_retry_after(response.headers.get("Retry-After", ""))
    if retry_after_s or response.status_code in _UNAVAILABLE_STATUSES:
        return DeliveryError(description, retry_after_s)
    if response.status_code in _REJECTION_STATUSES:
        return PermanentDeliveryError(description)
    return AmbiguousDeliveryError(description)


class WebhookOutput(CursorOutput):
    """Posts each message of the outbox. A response with a 2xx status acknowledges it."""

    def __init__(self, name: str, settings: WebhookSettings, cursor: Cursor) -> None:
        self._settings = settings
        self._client = create_webhook_client(settings)
        self._posted_conditions: dict[str, object] = {}  # by stream
        super().__init__(name, settings, cursor)

    @override
    def _accepts(self, message: Message) -> bool:
        if isinstance(message, Status):
            is_repeated = message.condition == self._posted_conditions.get(message.stream)
            if is_repeated or message.state == "starting":
                return False
        return super()._accepts(message)

    @override
    def _send(self, message: Message, *, is_update: bool) -> None:
        post_message(self._client, self._settings, encode_message(message))
        if isinstance(message, Status):
            # A late status may be from an earlier run, so the next one is posted even if equal.
            self._posted_conditions[message.stream] = None if message.late else message.condition

    @override
    def _on_stop(self) -> None:
        self._client.close()
