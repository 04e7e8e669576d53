"""Routes for the state of the site: streams, server-sent events, health and metrics."""

from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.sse import EventSourceResponse, ServerSentEvent
from prometheus_client import CONTENT_TYPE_LATEST

from streamspot.console.metrics import format_metrics
from streamspot.console.state import ConsoleState, StateDependency
from streamspot.messages import to_wire_fields

router = APIRouter(tags=["streams"])


@dataclass
class StreamResponse:
    status: dict[str, Any]
    since_audio_s: float | None
    hits_last_hour: int


@dataclass
class SiteResponse:
    streams: list[StreamResponse]
    problems: tuple[str, ...]


@router.get("/api/streams")
def get_site(state: StateDependency) -> SiteResponse:
    hit_counts = state.count_hits_in_last_hour()
    snapshot = state.monitor.get_snapshot()
    streams = [
        StreamResponse(to_wire_fields(status), since_audio_s, hit_counts.get(status.stream, 0))
        for status, since_audio_s in snapshot.streams
    ]
    return SiteResponse(streams, snapshot.problems)


@router.get("/api/news", response_class=EventSourceResponse)
async def stream_events(state: StateDependency, request: Request) -> AsyncIterator[ServerSentEvent]:
    """Send `hit` for each hit, `site` every second, and `changed` or `labels` after a change."""
    for hit in list(state.unstored_hits):
        yield ServerSentEvent(event="hit", data=to_wire_fields(hit))
    async for event in state.broadcaster.subscribe(heartbeat_s=1):
        if event:
            yield ServerSentEvent(event=event.name, data=event.data or {})
        elif _is_still_authenticated(state, request):
            yield ServerSentEvent(event="site", data=await run_in_threadpool(get_site, state))
        else:
            return


@router.get("/health", responses={503: {"description": "A stream or an output is failing"}})
def get_health(state: StateDependency, response: Response) -> dict[str, object]:
    """Return counts and no names, since this route needs no password."""
    snapshot = state.monitor.get_snapshot()
    healthy_count = sum(
        status.state == "up" and "silence" not in status.warnings for status, _ in snapshot.streams
    )
    is_ok = healthy_count == len(snapshot.streams) and not snapshot.problems
    response.status_code = 200 if is_ok else 503
    return {
        "ok": is_ok,
        "streams": len(snapshot.streams),
        "hearing": healthy_count,
        "problems": len(snapshot.problems),
        "dropped": sum(destination.dropped_count for destination in snapshot.destinations),
    }


@router.get("/metrics", response_class=Response)
def get_metrics(state: StateDependency) -> Response:
    return Response(format_metrics(state.monitor.get_snapshot()), media_type=CONTENT_TYPE_LATEST)


def _is_still_authenticated(state: ConsoleState, request: Request) -> bool:
    """Check again, since a session can expire and the password can change during a response."""
    try:
        return state.authenticator.is_authenticated(request)
    except HTTPException:
        return False
