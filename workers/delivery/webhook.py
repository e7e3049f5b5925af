"""Webhook notifications of ended jobs, signed with HMAC-SHA256."""

import hmac
import time

from workers.delivery.http import stream_request
from workers.settings import Settings, WebhookDestination


def post_webhook(settings: Settings, destination: WebhookDestination, event_id: str, body: bytes) -> None:
    """POST the JSON `body`. Raise PeerError unless the response status is 2xx."""
    timestamp = str(int(time.time()))
    signature = hmac.new(destination.secret.get_secret_value().encode(), f"{timestamp}.".encode() + body, "sha256")
    headers = {
        "Content-Type": "application/json",
        "MCIF-Event-Id": event_id,
        "MCIF-Timestamp": timestamp,
        "MCIF-Signature": f"sha256={signature.hexdigest()}",
    }
    with stream_request(settings, destination, "POST", "", headers, body):
        pass
