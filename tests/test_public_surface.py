"""Compare the public interface with the snapshots in `tests/surface`.

Typer, FastAPI and msgspec derive public names from identifiers, so an internal rename can break
users. The snapshots omit everything that may change: help text, annotations and class names.

After a deliberate addition, rewrite the snapshots and review their diff:

    UPDATE_SNAPSHOTS=1 pytest tests/test_public_surface.py

A changed or removed line is usually a breaking change. To pin the signature of a new function,
class or method, first add it to `DOCUMENTED_PARAMETERS`.
"""

import annotationlib
import difflib
import enum
import inspect
import json
import operator
import os
import shutil
import typing
from datetime import UTC, datetime

import httpx2
import msgspec
import pytest
import typer
import zmq
from prometheus_client.parser import text_string_to_metric_families
from sites import Site
from support import ROOT, generate_beeps, mix_scene, parse_json_lines, run_command, write_wav

import streamspot
from streamspot.cli import app

SNAPSHOT_DIRECTORY = ROOT / "tests" / "surface"
STORED_JOURNAL = ROOT / "tests" / "stored" / "release-0.1.0" / "journal.sqlite3"
TIMEOUT_S = 60

# The parameter names in docs/library.md. Any other parameter may be renamed: the snapshot shows it
# as `_` if it is required or precedes a documented positional parameter, and otherwise omits it.
DOCUMENTED_PARAMETERS = {
    "Archive": "paths settings start span",
    "ArchiveIndex": "path create",
    "ArchiveIndex.update": "archive",
    "Correction.of": "label",
    "CorrectionFolder": "data",
    "CorrectionFolder.add": "correction",
    "CorrectionFolder.undo": "number",
    "Effort": "jobs scheduler",
    "EventModel.classify": "samples",
    "EventModel.corrected": "corrections",
    "EventModel.load": "path",
    "EventModel.save": "path",
    "Filter": "since until streams labels",
    "Journal": "data",
    "Journal.entries": "",
    "KeywordFolder": "path",
    "KeywordFolder.load": "name",
    "KeywordFolder.remove": "name",
    "KeywordFolder.save": "keyword",
    "Listener": "source spotter",
    "Listener.stop": "",
    "Monitor": "config",
    "Monitor.run": "",
    "Monitor.stop": "",
    "Publisher": "endpoint",
    "Publisher.publish": "message",
    "Span": "since until",
    "Spotter": "keywords model threshold loud_noise stream labels",
    "Spotter.flush": "",
    "Spotter.for_stream": "name",
    "Spotter.from_settings": "settings",
    "Spotter.push": "samples",
    "Subscriber": "endpoint after",
    "Subscriber.receive": "timeout_s",
    "add_takes": "keyword takes wrong",
    "drop_take": "keyword number",
    "enroll": "name takes text language verifier",
    "evaluate": "clips spotter",
    "explain": "path spotter",
    "load_settings": "",
    "open_source": "source",
    "plot_report": "report path",
    "read_audio": "source",
    "scan": "source spotter",
    "scan_archive": "archive effort",
    "search_sound": "index clip",
    "search_word": "index keyword",
    "similar": "query collection model",
    "train": "clips background keep_shipped",
}


def assert_matches_snapshot(name, lines):
    """Compare the sorted `lines` with `tests/surface/<name>.txt`."""
    path = SNAPSHOT_DIRECTORY / f"{name}.txt"
    actual = sorted(set(lines))
    if os.environ.get("UPDATE_SNAPSHOTS") == "1":
        path.write_text("\n".join(actual) + "\n", encoding="utf-8")
    expected = path.read_text(encoding="utf-8").splitlines()
    diff = "\n".join(difflib.unified_diff(expected, actual, path.name, "actual", n=0, lineterm=""))
    if diff:
        pytest.fail(
            f"The public interface differs from its snapshot:\n{diff}\n"
            "If the change is deliberate, run this test again with UPDATE_SNAPSHOTS=1.",
            pytrace=False,
        )


def format_default(value):
    """Return the repr of a simple default, or `...` for an object whose type may be renamed."""
    if isinstance(value, enum.Enum):
        return repr(value.value)
    if value is None or value == () or isinstance(value, str | int | float):
        return repr(value)
    return "..."


def format_signature(name, documented_names):
    """Return the signature of `streamspot.<name>`, without annotations or undocumented names."""
    target = operator.attrgetter(name)(streamspot)
    signature = inspect.signature(target, annotation_format=annotationlib.Format.STRING)
    positional = []
    keyword_only = []
    for parameter in signature.parameters.values():
        if parameter.name == "self":
            continue
        text = "_"
        if parameter.name in documented_names:
            text = parameter.name
        if parameter.default is not parameter.empty:
            default = parameter.default if text != "_" else ...
            text += f"={format_default(default)}"
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            positional.append(text)
        elif parameter.kind is not parameter.KEYWORD_ONLY:
            positional.append(f"{text} [{parameter.kind.description}]")
        elif text != "_=...":
            keyword_only.append(text)
    while positional and positional[-1] == "_=...":
        positional.pop()
    if keyword_only:
        positional += ["*", *sorted(keyword_only)]
    return f"{name}({', '.join(positional)})"


def describe_command(path, command):
    """Yield a line for a command and for each of its parameters, then those of its subcommands."""
    yield path
    argument_count = 0
    for parameter in command.params:
        if parameter.param_type_name == "argument":
            argument_count += 1
            words = [f"argument {argument_count}"]
        else:
            words = ["|".join(parameter.opts + parameter.secondary_opts)]
            if parameter.is_flag:
                words.append("flag")
        if parameter.multiple or parameter.nargs == -1:
            words.append("repeatable")
        if parameter.required:
            words.append("required")
        elif parameter.default is not None:
            words.append(f"default={format_default(parameter.default)}")
        if choices := get_choices(parameter.type_descriptor.annotation):
            words.append(f"choices={','.join(sorted(choices))}")
        yield f"{path}: {' '.join(words)}"
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from describe_command(f"{path} {name}", subcommand)


def get_choices(annotation):
    """Return the values of the enums and literals in a type annotation."""
    if isinstance(annotation, typing.TypeAliasType):
        return get_choices(annotation.__value__)
    if isinstance(annotation, enum.EnumType):
        return [member.value for member in annotation]
    if typing.get_origin(annotation) is typing.Literal:
        return list(typing.get_args(annotation))
    return [value for argument in typing.get_args(annotation) for value in get_choices(argument)]


def describe_schema(path, schema, document, *, required=False):
    """Yield a line for each key path of a JSON schema, resolving each `$ref` in `document`."""
    variants = list(resolve_variants(schema, document))
    types = {variant.get("type", "any") for variant in variants if "enum" not in variant}
    values = {json.dumps(value) for variant in variants for value in variant.get("enum", ())}
    line = f"{path}: {' | '.join(sorted(types | values))}"
    if required:
        line += " required"
    if "default" in schema:
        line += f" default={json.dumps(schema['default'], sort_keys=True)}"
    yield line
    for variant in variants:
        for name, field in variant.get("properties", {}).items():
            is_required = name in variant.get("required", ())
            yield from describe_schema(f"{path}.{name}", field, document, required=is_required)
        for keyword, suffix in (("items", "[]"), ("additionalProperties", ".*")):
            if isinstance(variant.get(keyword), dict):
                yield from describe_schema(path + suffix, variant[keyword], document)


def resolve_variants(schema, document):
    """Yield the alternatives of a schema, with references followed and unions flattened."""
    if "$ref" in schema:
        target = document
        for key in schema["$ref"].split("/")[1:]:
            target = target[key]
        yield from resolve_variants(target, document)
    elif "anyOf" in schema:
        for variant in schema["anyOf"]:
            yield from resolve_variants(variant, document)
    elif "const" in schema:
        yield {"enum": [schema["const"]]}
    else:
        yield schema


def describe_struct(name, struct_type):
    """Yield a line for each key path of a msgspec type. Paths are described as strings."""
    schema = msgspec.json.schema(struct_type, schema_hook=lambda _: {"type": "string"})
    yield from describe_schema(name, schema, schema)


def describe_operation(prefix, operation, document):
    """Yield the parameters, request body and responses of an OpenAPI operation."""
    for parameter in operation.get("parameters", ()):
        path = f"{prefix} {parameter['in']} {parameter['name']}"
        required = parameter["required"]
        yield from describe_schema(path, parameter["schema"], document, required=required)
    bodies = dict(operation["responses"])
    bodies.pop("422", None)  # FastAPI generates this schema, and the console does not use it.
    if "requestBody" in operation:
        bodies["request"] = operation["requestBody"]
    for name, body in bodies.items():
        if not body.get("content"):
            yield f"{prefix} {name}"
        for media_type, content in body.get("content", {}).items():
            path = f"{prefix} {name} {media_type} body"
            yield from describe_schema(path, content.get("schema", {}), document)


def format_keys(name, fields):
    return f"{name}: {' '.join(sorted(fields))}"


def receive_frames(socket):
    assert socket.poll(1000 * TIMEOUT_S), f"no message within {TIMEOUT_S} s"
    return socket.recv_multipart()


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Run a monitor. It ends the journal's ongoing event, so that every metric has a sample."""
    directory = tmp_path_factory.mktemp("site")
    (directory / "keywords").mkdir()
    with Site(directory, directory / "keywords", extra="[journal]\ndays = 36500") as site:
        site.data_directory.mkdir()
        shutil.copy(STORED_JOURNAL, site.data_directory)
        site.start()
        site.wait_for_message(lambda message: message.kind == "status")
        yield site


@pytest.fixture(scope="module")
def client(site):
    with httpx2.Client(base_url=site.url, timeout=TIMEOUT_S, trust_env=False) as client:
        yield client


@pytest.fixture(scope="module")
def clip_directory(tmp_path_factory):
    """Create two labels with three synthetic clips each."""
    directory = tmp_path_factory.mktemp("clips")
    for label, pitch_hz in (("siren", 900), ("beeps", 3000)):
        (directory / label).mkdir()
        for index in range(3):
            samples = mix_scene(2, (0.5, generate_beeps(pitch_hz + 50 * index)))
            write_wav(directory / label / f"{index}.wav", samples)
    return directory


def test_library_matches_snapshot():
    lines = []
    for name in streamspot.__all__:
        export = getattr(streamspot, name)
        words = ["class" if inspect.isclass(export) else "function"]
        if hasattr(export, "__enter__"):
            words.append("context manager")
        if hasattr(export, "__iter__"):
            words.append("iterable")
        lines.append(f"{name}: {', '.join(words)}")
    for name, parameter_names in DOCUMENTED_PARAMETERS.items():
        lines.append(format_signature(name, parameter_names.split()))
    assert_matches_snapshot("library", lines)


def test_results_have_documented_attributes(tmp_path, clip_directory):
    clip_path = clip_directory / "siren" / "0.wav"
    assert sum(len(block.samples) for block in streamspot.open_source(clip_path).blocks()) == 32_000

    report = streamspot.evaluate(clip_directory)
    assert report.tallies
    assert "siren" in report.confusion
    assert report.term_weighted_value <= 1

    ranking = streamspot.similar(clip_path, clip_directory)
    assert len([cosine for _, cosine in ranking.clips]) == 5

    archive = streamspot.Archive([clip_path])
    ((recording, _),) = streamspot.scan_archive(archive, streamspot.Effort(1))
    assert recording.path == clip_path
    assert recording.problem is None

    config = tmp_path / "site.toml"
    config.write_text(
        'data = "data"\npublish = "tcp://127.0.0.1:*"\n'
        f"[streams.gate]\nsource = {json.dumps(str(clip_path))}"
    )
    with streamspot.Monitor(config) as monitor:
        assert monitor.on_message == []


def test_commands_match_snapshot():
    assert_matches_snapshot("commands", describe_command("streamspot", typer.main.get_command(app)))


def test_configuration_matches_snapshot():
    assert_matches_snapshot("configuration", describe_struct("config", streamspot.Settings))


def test_openapi_document_matches_snapshot(client):
    document = client.get("/openapi.json").json()
    lines = []
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            lines += describe_operation(f"{path} {method.upper()}", operation, document)
    assert_matches_snapshot("openapi", lines)


def test_message_types_match_snapshot():
    lines = []
    for name in ("Hit", "Status"):
        message_type = getattr(streamspot, name)
        lines += describe_struct(name, message_type)
        lines.append(format_keys(f"{name} attributes", message_type.__struct_fields__))
    assert_matches_snapshot("messages", lines)


def test_published_frames_match_snapshot():
    hit = streamspot.Hit(
        stream="Hof ü/1", kind="event", label="car horn", score=1, start=1, end=3, peak=2
    )
    status = streamspot.Status(
        stream="Hof ü/1", state="up", time=datetime.now(UTC), audio_s=3, level_dbfs=-30
    )
    messages = {
        "hit": hit,
        "hit, with optional fields": msgspec.structs.replace(
            hit, stored=True, replay=True, late=True
        ),
        "status": status,
        "status, with optional fields": msgspec.structs.replace(status, replay=True, late=True),
    }
    lines = []
    with (
        streamspot.Publisher("tcp://127.0.0.1:*") as publisher,
        zmq.Context.instance().socket(zmq.SUB) as socket,
    ):
        socket.subscribe("")
        socket.connect(publisher.endpoint)
        for name, message in messages.items():
            publisher.publish(message)
            topic, body = receive_frames(socket)
            lines.append(f"{message.kind} topic: {topic.decode()}")
            lines.append(format_keys(name, json.loads(body)))
    assert_matches_snapshot("zeromq", lines)


def test_catch_up_frames_match_snapshot(site):
    status = site.wait_for_message(lambda message: message.kind == "status")
    with zmq.Context.instance().socket(zmq.REQ) as socket:
        socket.linger = 0
        socket.connect(f"tcp://127.0.0.1:{status.catch_up_port}")
        socket.send_json({"after": 1})
        header, first_hit, *_ = map(json.loads, receive_frames(socket))
    assert first_hit["seq"] == 2
    lines = [format_keys("header", header), format_keys("hit", first_hit)]
    assert_matches_snapshot("catch_up", lines)


def test_metrics_match_snapshot(client):
    lines = []
    for family in text_string_to_metric_families(client.get("/metrics").text):
        if family.name.startswith("process_"):  # These depend on the operating system.
            continue
        assert family.samples, f"{family.name} has no sample, so its labels are unknown"
        for sample in family.samples:
            labels = [
                f"{name}={value}" if name in ("output", "warning") else name
                for name, value in sorted(sample.labels.items())
            ]
            lines.append(f"{sample.name}{{{','.join(labels)}}}: {family.type}")
    assert_matches_snapshot("metrics", lines)


def test_json_output_matches_snapshot(tmp_path, site, client, clip_directory):
    config = tmp_path / "training.toml"
    config.write_text('[training]\ndocuments = "clips"\ncodebooks = 1\nwords = 8\nrank = 2\n')
    clip_path = clip_directory / "siren" / "0.wav"
    arguments = {
        "train": [clip_directory, "--output", tmp_path / "model", "--config", config],
        "classify": [clip_path],
        "similar": [clip_path, clip_directory],
        "evaluate": [clip_directory],
        "hits": ["--config", site.config],
    }
    records = {
        command: parse_json_lines(run_command(command, *command_arguments, "--format", "jsonl"))[0]
        for command, command_arguments in arguments.items()
    }
    records["evaluate labels[]"] = records["evaluate"]["labels"][0]
    records["evaluate confusion.*"] = {"missed"} & set(records["evaluate"]["confusion"]["siren"])
    # The OpenAPI document describes these two responses only as objects.
    records["GET /health"] = client.get("/health").json()
    records["GET /api/session"] = client.get("/api/session").json()
    lines = [format_keys(name, record) for name, record in records.items()]
    assert_matches_snapshot("json_output", lines)
