"""`push`: to a Pushgateway, for jobs that end before Prometheus would scrape them."""

from __future__ import annotations

import base64
import socket
import threading
from collections.abc import Callable
from urllib.parse import urlsplit

from prometheus_client.exposition import default_handler

from pipestats.aggregators import Aggregators
from pipestats.clock import EPOCH, now
from pipestats.exporters.periodic import Publisher
from pipestats.exporters.prometheus.aggregator import exporter_of
from pipestats.exporters.prometheus.exporter import Labels, last_success_text, rank_label
from pipestats.exporters.server import CONTENT_TYPE
from pipestats.notices import check_callable, check_name, check_number

_KEPT_GROUP = "pipestats_record/last_success"  # a label and its value


def push(
    gateway: str,
    job: str,
    *,
    every_seconds: float = 15,
    timeout_seconds: float = 10,
    aggregator: Aggregators = None,
    labels: Labels | None = None,
    handler: Callable[..., Callable[[], None]] | None = None,
    root: str | None = None,
) -> Publisher:
    """Push the totals to a Pushgateway from a thread: now, periodically, and at `close()` or exit.

    Each push replaces the group named by `job` and `labels`, whose `instance` and `rank` default to
    this host and rank. `handler` is as for prometheus-client's `push_to_gateway`.
    """
    base = _check_gateway(gateway)
    job = check_name("job", job)
    every_seconds = check_number("every_seconds", every_seconds)
    timeout = min(check_number("timeout_seconds", timeout_seconds), threading.TIMEOUT_MAX)
    check_callable("handler", handler)
    exporter = exporter_of(aggregator, labels, root)
    if "job" in exporter.labels:
        raise ValueError('labels can\'t have the name "job" in a push: the job argument sets it')
    group = {"instance": socket.gethostname(), **rank_label(), **exporter.labels}
    # Base64 is the one form that the gateway reads back right for spaces, slashes and plus signs.
    url = f"{base}/metrics" + "".join(
        f"/{name}@base64/{base64.urlsafe_b64encode(value.encode()).decode()}"
        for name, value in [("job", job), *sorted(group.items())]
    )

    def put(url: str, data: bytes) -> None:
        request, headers = handler or default_handler, [("Content-Type", CONTENT_TYPE)]
        request(url=url, method="PUT", timeout=timeout, headers=headers, data=data)()

    def send(outcome: str) -> None:
        put(url, exporter.text(outcome=outcome, sent=now() + EPOCH))
        if outcome == "succeeded":  # It has a group of its own, which the next run won't replace.
            put(f"{url}/{_KEPT_GROUP}", last_success_text(now() + EPOCH))

    return Publisher(send, url, f"push to {base}", every_seconds, timeout)


def _check_gateway(gateway: str) -> str:
    url = check_name("gateway", gateway)
    url = url if "://" in url else f"http://{url}"
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    # The message leaves the value out, since it may hold a password.
    if not usable or any(character in url for character in "@?# "):
        raise ValueError(
            'gateway must be "host:port" or an http or https URL, without a query or a password '
            "(for one, pass handler=)"
        )
    return url.rstrip("/")
