"""Routes for stored hits, their clips and their verdicts."""

import contextlib
import functools
import itertools
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Body, Depends, HTTPException, Query, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import FileResponse, StreamingResponse
from pydantic import AwareDatetime

from streamspot.audio.clips import Clip
from streamspot.audio.sources import read_audio
from streamspot.console.state import StateDependency
from streamspot.formatting.spectrogram import render_spectrogram
from streamspot.formatting.text import HitFormatter, OutputFormat
from streamspot.journal.reader import Entry, Filter, Verdict
from streamspot.messages import to_wire_fields
from streamspot.monitor import feedback
from streamspot.outputs.clips import get_clip_path
from streamspot.util.errors import StreamspotError

router = APIRouter(prefix="/api/hits", tags=["hits"])

_EXPORT_CHUNK_LINES = 500


@dataclass
class HitResponse:
    hit: dict[str, Any]
    number: int
    verdict: Verdict | None
    clip_bytes: int


@dataclass
class VerdictResponse:
    verdict: Verdict | None
    learned: bool = False
    partly: bool = False  # the sound is longer than its clip
    why_not: str | None = None


async def _parse_filter(
    since: AwareDatetime | None = None,
    until: AwareDatetime | None = None,
    stream: Annotated[tuple[str, ...], Query()] = (),
    label: Annotated[tuple[str, ...], Query()] = (),
    text: str = "",
    verdict: Verdict | Literal["open"] | None = None,
    least_score: Annotated[float | None, Query(ge=0, le=1)] = None,
) -> Filter:
    return Filter(
        since=since,
        until=until,
        streams=stream,
        labels=label,
        text=text,
        verdict=verdict,
        min_score=least_score,
    )


def _get_entry(hit_id: str, state: StateDependency) -> Entry:
    entry = state.monitor.journal.find_entry(hit_id)
    if not entry:
        raise HTTPException(404, "the journal has no hit with this id")
    return entry


FilterDependency = Annotated[Filter, Depends(_parse_filter)]
EntryDependency = Annotated[Entry, Depends(_get_entry)]


@router.get("")
def list_hits(
    state: StateDependency,
    entry_filter: FilterDependency,
    count: Annotated[int, Query(ge=1, le=1000)] = 50,
    before: Annotated[int | None, Query(ge=1, le=2**62)] = None,
) -> list[HitResponse]:
    """List hits, newest first. For the next page, pass the last `number` as `before`."""
    entries = state.monitor.journal.list_newest(entry_filter, count, before=before)
    return [get_hit(state, entry) for entry in entries]


@router.get("/export", response_class=StreamingResponse)
async def export_hits(
    state: StateDependency, entry_filter: FilterDependency, format: Literal["csv", "jsonl"] = "csv"
) -> Response:
    """Export all matching hits, oldest first, as `streamspot hits` prints them."""
    zone = state.settings.zone
    formatter = HitFormatter(OutputFormat(format), zone=zone, extra_columns=("verdict",))
    lines = (
        formatter.format_hit(entry.hit, {"verdict": entry.verdict})
        for entry in state.monitor.journal.entries(entry_filter)
    )

    async def read_chunk() -> str:
        async with state.export_lock:  # many exports then use no more CPU than one
            return await run_in_threadpool("".join, itertools.islice(lines, _EXPORT_CHUNK_LINES))

    # Read before the response starts, while an error can still set the status code.
    first_chunk = formatter.format_header(None) + await read_chunk()

    async def stream_chunks() -> AsyncIterator[str]:
        yield first_chunk
        while chunk := await read_chunk():
            yield chunk

    return StreamingResponse(
        stream_chunks(),
        headers={"Content-Disposition": f'attachment; filename="hits.{format}"'},
        media_type="text/csv" if format == "csv" else "application/jsonl",
    )


@router.get("/{hit_id}")
def get_hit(state: StateDependency, entry: EntryDependency) -> HitResponse:
    clip_bytes = 0
    with contextlib.suppress(OSError, StreamspotError):
        clip_bytes = get_clip_path(state.monitor.data_directory, entry.hit.id).stat().st_size
    return HitResponse(to_wire_fields(entry.hit), entry.number, entry.verdict, clip_bytes)


@router.get("/{hit_id}/clip.wav", response_class=FileResponse)
def get_clip(state: StateDependency, entry: EntryDependency) -> Response:
    path = get_clip_path(state.monitor.data_directory, entry.hit.id)
    if not path.is_file():
        raise HTTPException(404, "this hit has no clip")
    return FileResponse(path, media_type="audio/wav")


@router.get("/{hit_id}/spectrogram.jpg", response_class=Response, dependencies=[Depends(get_clip)])
def get_spectrogram(state: StateDependency, entry: EntryDependency) -> Response:
    clip = feedback.locate_hit_in_clip(entry, state.settings)
    image = _render_clip(clip, get_hit(state, entry).clip_bytes)
    return Response(image, media_type="image/jpeg")


@functools.lru_cache(500)  # browsers may cache nothing
def _render_clip(clip: Clip, _clip_bytes: int) -> bytes:
    """Render a spectrogram. The size is part of the cache key, because a new clip still grows."""
    return render_spectrogram(read_audio(clip.path), clip.start_s, clip.end_s)


@router.put("/{hit_id}/verdict")
def set_verdict(
    state: StateDependency,
    entry: EntryDependency,
    verdict: Annotated[Verdict | None, Body(embed=True)] = None,
) -> VerdictResponse:
    """Store a verdict. `false_alarm` trains the detector; any other verdict or null undoes that."""
    state.monitor.journal.set_verdict(entry.hit.id, verdict)
    state.broadcaster.publish("changed")
    if "false_alarm" not in (verdict, entry.verdict):
        return VerdictResponse(verdict)
    if verdict == "false_alarm":
        feedback.wait_for_complete_clip(entry, state.settings)
    with state.edit_labels():
        latest = _get_entry(entry.hit.id, state)  # another page may have changed the verdict
        if latest.verdict != "false_alarm":
            feedback.undo_false_alarm(latest.hit, state.settings)
            return VerdictResponse(latest.verdict)
        try:
            feedback.learn_false_alarm(latest, state.settings)
        except StreamspotError as error:
            return VerdictResponse(latest.verdict, why_not=str(error))
        is_partial = feedback.is_longer_than_clip(latest.hit)
        return VerdictResponse(latest.verdict, learned=True, partly=is_partial)
