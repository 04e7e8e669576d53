"""Queries the journal and records verdicts. It is safe to use while a monitor writes."""

import contextlib
import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec

from streamspot.journal.database import JOURNAL_SCHEMA, get_journal_path, to_epoch_ms
from streamspot.journal.outbox import is_late
from streamspot.labels.names import normalize_label
from streamspot.messages import Hit, HitKind
from streamspot.storage.sqlite import translate_errors
from streamspot.util.errors import StorageError

type Verdict = Literal["acknowledged", "confirmed", "false_alarm"]
type _NameColumn = Literal["stream", "label"]

_PAGE_ROWS = 500
_SELECT_ENTRIES = (
    "SELECT hits.seq, body, verdict FROM hits CROSS JOIN messages ON messages.seq = last_seq"
)
_HIT_KIND = "(SELECT json_extract(body, '$.kind') FROM messages WHERE messages.seq = last_seq)"
_IN_JSON_ARRAY = "IN (SELECT value FROM json_each(?))"
_HIT_DECODER = msgspec.json.Decoder(Hit)


class Entry(NamedTuple):
    """One stored sound."""

    number: int  # the `seq` of its first message
    hit: Hit  # its latest message
    verdict: Verdict | None


@dataclass(frozen=True, kw_only=True)
class Filter:
    """Selects entries. A field that is left at its default selects all of them."""

    since: datetime | None = None
    until: datetime | None = None
    streams: Sequence[str] = ()
    labels: Sequence[str] = ()
    kind: HitKind | None = None
    text: str = ""  # a substring of the stream name or of the label
    verdict: Verdict | Literal["open"] | None = None
    min_score: float | None = None


class Journal:
    """The hits stored in the directory `data`.

    Each query has its own connection, so that no reader blocks checkpoints of the write-ahead log.
    """

    def __init__(self, data: str | os.PathLike[str]) -> None:
        self.path = get_journal_path(Path(data))

    def __iter__(self) -> Iterator[Entry]:
        return self.entries(Filter())

    def entries(self, entry_filter: Filter) -> Iterator[Entry]:
        """Yield the matching entries, oldest first."""
        conditions, parameters = self._build_conditions(entry_filter)
        query = (
            f"{_SELECT_ENTRIES} WHERE hits.seq > ? {conditions} "
            f"ORDER BY hits.seq LIMIT {_PAGE_ROWS}"
        )
        last_number = 0
        while page := self._query_entries(query, last_number, *parameters):
            if page[-1].number <= last_number:  # the loop would never end
                raise StorageError(f"{self.path} is corrupt: its rows are out of order")
            yield from page
            last_number = page[-1].number

    def list_newest(
        self, entry_filter: Filter, count: int, *, before: int | None = None
    ) -> list[Entry]:
        """Return up to `count` matching entries with a `number` below `before`, newest first."""
        conditions, parameters = self._build_conditions(entry_filter)
        query = f"{_SELECT_ENTRIES} WHERE hits.seq < ? {conditions} ORDER BY hits.seq DESC LIMIT ?"
        return self._query_entries(query, before or 2**62, *parameters, count)

    def find_entry(self, hit_id: str) -> Entry | None:
        entries = self._query_entries(f"{_SELECT_ENTRIES} WHERE id = ?", hit_id)
        return entries[0] if entries else None

    def list_open_events(self) -> list[Hit]:
        return [entry.hit for entry in self._query_entries(f"{_SELECT_ENTRIES} WHERE ongoing")]

    def list_messages_after(self, seq: int) -> list[Hit]:
        """Return one page of hit messages in the order of publication, with `late` set."""
        query = (
            f"SELECT stored_ms, body FROM messages WHERE seq > ? ORDER BY seq LIMIT {_PAGE_ROWS}"
        )
        return [
            msgspec.structs.replace(self._decode_hit(body), late=is_late(stored_ms / 1000))
            for stored_ms, body in self._execute(query, seq)
        ]

    def get_first_message(self, entry: Entry) -> Hit:
        rows = self._execute("SELECT body FROM messages WHERE seq = ?", entry.number)
        return self._decode_hit(rows[0][0]) if rows else entry.hit

    def list_scores(self, entry_filter: Filter) -> list[tuple[float, Verdict | None]]:
        """Return the score and the verdict of each matching entry."""
        conditions, parameters = self._build_conditions(entry_filter, use_time_index=True)
        return self._execute(f"SELECT score, verdict FROM hits WHERE 1 {conditions}", *parameters)

    def list_near_miss_scores(self, entry_filter: Filter) -> list[float]:
        conditions, parameters = self._build_conditions(replace(entry_filter, labels=(), kind=None))
        if names := self._expand_names("label", entry_filter.labels):
            kinds = [entry_filter.kind] if entry_filter.kind else ["keyword", "event"]
            qualified_names = [f"{kind}:{name}" for kind in kinds for name in names]
            conditions += f" AND label {_IN_JSON_ARRAY}"
            parameters.append(json.dumps(names + qualified_names))
        rows = self._execute(f"SELECT score FROM near_misses WHERE 1 {conditions}", *parameters)
        return [score for (score,) in rows]

    def count_hits_by_stream(self, since: datetime) -> dict[str, int]:
        query = "SELECT stream, count(*) FROM hits WHERE time_ms >= ? GROUP BY stream"
        return dict(self._execute(query, to_epoch_ms(since)))

    def set_verdict(self, hit_id: str, verdict: Verdict | None) -> None:
        query = "UPDATE hits SET verdict = ? WHERE id = ? RETURNING 1"
        if not self._execute(query, verdict, hit_id):
            raise StorageError(f"the journal has no hit with id {hit_id!r}")

    def _build_conditions(
        self, entry_filter: Filter, *, use_time_index: bool = False
    ) -> tuple[str, list[object]]:
        """Return SQL of the form ` AND ... AND ...`, and its parameters."""
        # A unary + keeps SQLite off the time index, with which it would sort again for each page.
        time_column = "time_ms" if use_time_index else "+time_ms"
        streams = self._expand_names("stream", entry_filter.streams)
        labels = self._expand_names("label", entry_filter.labels)
        candidates = {
            f"{time_column} >= ?": to_epoch_ms(entry_filter.since),
            f"{time_column} < ?": to_epoch_ms(entry_filter.until),
            "score >= ?": entry_filter.min_score,
            "coalesce(verdict, 'open') = ?": entry_filter.verdict,
            f"stream {_IN_JSON_ARRAY}": json.dumps(streams) if streams else None,
            f"label {_IN_JSON_ARRAY}": json.dumps(labels) if labels else None,
            f"{_HIT_KIND} = ?": entry_filter.kind,
        }
        active = {condition: value for condition, value in candidates.items() if value is not None}
        sql = "".join(f" AND {condition}" for condition in active)
        parameters: list[object] = list(active.values())
        if text := normalize_label(entry_filter.text):
            alternatives = self._build_text_conditions(text)
            sql += f" AND ({' OR '.join(alternatives)})" if alternatives else " AND 0"
            parameters += alternatives.values()
        return sql, parameters

    def _build_text_conditions(self, text: str) -> dict[str, str]:
        """Return a condition and its parameter for each column with names that contain `text`."""
        conditions = {}
        for column in ("stream", "label"):
            names = [name for name in self._list_names(column) if text in normalize_label(name)]
            if names:
                conditions[f"{column} {_IN_JSON_ARRAY}"] = json.dumps(names)
        return conditions

    def _expand_names(self, column: _NameColumn, requested: Sequence[str]) -> list[str]:
        """Return `requested`, and other stored spellings unless every name is stored exactly."""
        if not requested:
            return []
        normalized = set(map(normalize_label, requested))
        matches = [name for name in self._list_names(column) if normalize_label(name) in normalized]
        if set(requested) <= set(matches):
            return list(requested)
        return [*requested, *matches]  # a name that has only near misses is not in `names`

    def _list_names(self, column: _NameColumn) -> list[str]:
        return [name for (name,) in self._execute("SELECT name FROM names WHERE kind = ?", column)]

    def _query_entries(self, query: str, *parameters: object) -> list[Entry]:
        rows = self._execute(query, *parameters)
        return [Entry(number, self._decode_hit(body), verdict) for number, body, verdict in rows]

    def _decode_hit(self, body: str) -> Hit:
        with translate_errors(self.path):
            return _HIT_DECODER.decode(body)

    def _execute(self, query: str, *parameters: object) -> list[Any]:
        with (
            contextlib.closing(JOURNAL_SCHEMA.connect(self.path)) as database,
            translate_errors(self.path),
            database,
        ):
            return database.execute(query, parameters).fetchall()
