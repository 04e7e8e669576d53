"""Routes that enroll a draft keyword, test it, store it, and delete keywords."""

from dataclasses import dataclass
from typing import Annotated

from fastapi import APIRouter, Body, HTTPException
from pydantic import Base64Bytes, BaseModel, Field

from streamspot.audio.sources import read_audio
from streamspot.audio.sources.decoder import Upload
from streamspot.console.state import ConsoleState, StateDependency
from streamspot.keywords.enrollment import enroll, find_warnings
from streamspot.keywords.keyword import Keyword
from streamspot.keywords.store import KeywordFolder
from streamspot.keywords.takes import MAX_TAKE_FILE_S, to_take
from streamspot.labels.names import normalize_label, resolve_names
from streamspot.messages import generate_id
from streamspot.monitor.overrides import delete_overrides, update_overrides
from streamspot.settings import StreamSettings
from streamspot.spotter import Spotter
from streamspot.stream_config import LabelKey, Models
from streamspot.util.arrays import Float32Array

router = APIRouter(prefix="/api", tags=["keywords"])

# With a length limit, pydantic also rejects an unpaired surrogate.
_ShortText = Annotated[str, Field(max_length=300)]


class AudioUpload(BaseModel, extra="forbid"):
    name: _ShortText = "the recording"
    content: Base64Bytes

    def decode_samples(self) -> Float32Array:
        return read_audio(Upload(self.name, self.content), max_duration_s=MAX_TAKE_FILE_S)


class DraftRequest(BaseModel, extra="forbid"):
    name: _ShortText
    takes: Annotated[list[AudioUpload], Field(max_length=20)] = []
    text: _ShortText | None = None
    language: _ShortText = "en"
    verifier: bool = True


@dataclass
class DraftResponse:
    id: str
    name: str
    length_s: float
    advice: list[str]


@dataclass
class TrialResponse:
    heard: int  # the number of hits at the site's threshold
    best_score: float


@router.post("/drafts", status_code=201)
def create_draft(state: StateDependency, request: DraftRequest) -> DraftResponse:
    """Enroll a keyword without enabling it. The latest 20 drafts are kept, in memory only."""
    _check_name_is_unused(request.name, state)
    with state.training_lock:
        keyword = enroll(
            request.name,
            [to_take(upload.decode_samples(), origin=upload.name) for upload in request.takes],
            text=request.text,
            language=request.language,
            verifier=request.verifier,
        )
    draft_id = generate_id()
    state.drafts.append((draft_id, keyword))
    return DraftResponse(draft_id, keyword.name, keyword.length_s, list(find_warnings(keyword)))


@router.post("/drafts/{draft}/trials")
def run_trial(state: StateDependency, draft: str, upload: AudioUpload) -> TrialResponse:
    """Search a recording for a draft keyword."""
    keywords = (_get_draft(draft, state),)
    models = Models(keywords, state.models.event_model, state.models.search, loud_noise=False)
    config = models.resolve_stream_config("", StreamSettings(labels=(), threshold=0))
    spotter = Spotter.from_config(models, config)
    scores = [hit.score for hit in spotter.push(upload.decode_samples()) + spotter.flush()]
    hit_count = sum(score >= state.settings.threshold for score in scores)
    return TrialResponse(hit_count, max(scores, default=0))


@router.post("/keywords", status_code=204)
def add_keyword(
    state: StateDependency, draft: Annotated[str, Body()], streams: Annotated[list[str], Body()]
) -> None:
    """Store a draft as a keyword, and enable it on `streams`."""
    keyword = _get_draft(draft, state)
    label = LabelKey("keyword", keyword.name)
    all_streams = list(state.settings.streams)
    enabled_streams = resolve_names(streams, all_streams, "stream")
    changes = {name: {"on": name in enabled_streams} for name in all_streams}
    keywords = KeywordFolder(state.settings.keywords)

    def enable_keyword() -> Keyword:
        _check_name_is_unused(keyword.name, state)
        if keyword.name in keywords:  # it is corrupt, or a command has just saved it
            raise HTTPException(409, f"a keyword file for {keyword.name!r} exists already")
        # The overrides come first, so that the keyword is never enabled on another stream.
        delete_overrides(state.monitor.data_directory, label, state.models.labels)
        update_overrides(state.monitor.data_directory, label, changes, state.models.labels)
        return keyword

    with state.edit_labels():
        keywords.replace_with(keyword.name, enable_keyword)


@router.delete("/keywords", status_code=204)
def delete_keyword(state: StateDependency, name: str) -> None:
    """Delete a keyword with its takes, unless the configuration file refers to it."""
    keywords = KeywordFolder(state.settings.keywords)
    with state.edit_labels():
        keyword = keywords.load(name)
        keywords.remove(name)
        if error := state.monitor.reload():
            keywords.save(keyword)
            raise HTTPException(409, f"fix the configuration first: {error}")
        label = LabelKey("keyword", keyword.name)
        delete_overrides(state.monitor.data_directory, label, state.models.labels)


def _get_draft(draft_id: str, state: ConsoleState) -> Keyword:
    keyword = dict(state.drafts).get(draft_id)
    if not keyword:
        raise HTTPException(404, "this draft no longer exists: create it again")
    return keyword


def _check_name_is_unused(name: str, state: ConsoleState) -> None:
    labels = set(state.models.labels) - state.models.optional_labels  # "music" may be a keyword
    if normalize_label(name) in (normalize_label(label.name) for label in labels):
        raise HTTPException(409, f"a label named {name!r} exists already")
