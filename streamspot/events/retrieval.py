"""Similarity search: ranks clips by the cosine of their latent vectors with a query's."""

import os
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from threadpoolctl import threadpool_limits

from streamspot.audio.clips import Clip, ClipLike, SegmentReadFunction, expand_clips
from streamspot.audio.sources import read_segment
from streamspot.audio.units import (
    SILENCE_DBFS,
    compute_envelope_dbfs,
    compute_level_dbfs,
    to_samples,
)
from streamspot.events.corrections import CONTEXT_S
from streamspot.events.latent import SAMPLES_PER_LEVEL, TAIL_S, LatentEncoder
from streamspot.events.model import EventModel
from streamspot.util.arrays import Float32Array
from streamspot.util.errors import AudioError, ExampleError
from streamspot.util.threads import ProgressCallback, ignore_progress, map_in_threads

_MAX_QUERY_S = 60


@dataclass(frozen=True)
class Ranking:
    clips: list[tuple[Clip, float]]  # each with its cosine similarity, the highest first
    errors: list[AudioError]  # one for each clip that could not be read


def similar(
    query: ClipLike,
    collection: Iterable[ClipLike] | str | os.PathLike[str],
    model: EventModel | None = None,
    *,
    progress: ProgressCallback = ignore_progress,
) -> Ranking:
    """Rank the files, segments and directories of `collection` by their similarity to `query`.

    The query itself is excluded. `progress` counts clips.
    """
    latent = (model or EventModel.load()).latent
    query_clip = Clip.parse(query)
    query_samples = query_clip.read()
    if compute_level_dbfs(query_samples) <= SILENCE_DBFS:
        raise ExampleError(f"{query_clip} is silent")
    clips = {_resolve_clip(clip): clip for clip in expand_clips(collection)}
    clips.pop(_resolve_clip(query_clip), None)
    if not clips:
        raise ExampleError("the collection contains no clip other than the query")
    query_vector = compute_clip_vector(query_samples, latent)

    def compare_clip(clip: Clip) -> tuple[Clip, float] | AudioError:
        try:
            return clip, float(compute_clip_vector(clip.read(), latent) @ query_vector)
        except AudioError as error:
            return error

    ranking = Ranking([], [])
    with (
        threadpool_limits(1),
        map_in_threads(compare_clip, clips.values(), progress=progress) as results,
    ):
        for result in results:
            if isinstance(result, AudioError):
                ranking.errors.append(result)
            else:
                ranking.clips.append(result)
    ranking.clips.sort(key=lambda result: -result[1])
    return ranking


def compute_clip_vector(samples: Float32Array, latent: LatentEncoder) -> Float32Array:
    """Return the unit vector of a clip's loud part, so that silence does not make clips similar."""
    padded = np.pad(samples, (0, to_samples(TAIL_S)))
    rows = latent.extractor.compute_rows(padded)
    step_s = latent.extractor.step_s
    levels_db = compute_envelope_dbfs(padded, to_samples(step_s))[: len(rows)]
    is_loud = levels_db > levels_db.max() - 25
    follows_loud = np.convolve(is_loud, np.ones(round(0.4 / step_s)))[: len(rows)] > 0
    return _normalize_vector(latent.encode_clip(rows[follows_loud]))


def compute_query_vector(
    clip: Clip, latent: LatentEncoder, read: SegmentReadFunction = read_segment
) -> Float32Array:
    """Return the unit mean of the windows over a clip's loud part, as encoded within its stream."""
    samples, segment = clip.read_with_context(CONTEXT_S, max_duration_s=_MAX_QUERY_S, read=read)
    if compute_level_dbfs(samples[segment]) <= SILENCE_DBFS:
        raise ExampleError(f"{clip} is silent")
    padded = np.pad(samples, (0, to_samples(TAIL_S)))
    vectors = latent.encode_windows(latent.extractor.compute_rows(padded))
    without_context = np.zeros_like(padded)
    without_context[segment] = samples[segment]
    levels_db = compute_envelope_dbfs(without_context, SAMPLES_PER_LEVEL)
    is_loud = latent.windows.find_loud(levels_db, len(vectors))
    # A single window would match many unrelated sounds.
    return _normalize_vector(vectors[is_loud].sum(axis=0))


def _normalize_vector(vector: Float32Array) -> Float32Array:
    return np.asarray(vector / max(float(np.linalg.norm(vector)), 1e-9), np.float32)


def _resolve_clip(clip: Clip) -> Clip:
    return Clip(clip.path.resolve(), clip.span_s)
