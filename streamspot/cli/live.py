"""The commands for one live stream: `listen`, `watch` and `devices`."""

import signal
from typing import Annotated

from typer import Argument, Option

from streamspot.cli import options
from streamspot.cli.terminal import print_error, print_message, show_level_meter
from streamspot.formatting.text import (
    HitFormatter,
    HitPrinter,
    OutputFormat,
    escape_control_characters,
)
from streamspot.messages import Hit
from streamspot.settings import DEFAULT_ENDPOINT, MICROPHONE_PREFIX
from streamspot.util.errors import MessageError
lazy from streamspot.audio.capture import list_input_devices
lazy from streamspot.live.listener import Listener
lazy from streamspot.outputs.publisher import Publisher
lazy from streamspot.outputs.subscriber import HeartbeatTracker, Subscriber
lazy from streamspot.spotter import Spotter
lazy from streamspot.stream_config import resolve_output_filter


def listen(
    source: Annotated[
        str,
        Argument(
            help="mic:NAME, a URL, a file, - for raw PCM, or the name of a configured stream. "
            "[default: the default microphone]",
            show_default=False,
        ),
    ] = MICROPHONE_PREFIX,
    keywords: options.Keywords = None,
    model: options.Model = None,
    labels: options.Labels = None,
    threshold: options.Threshold = None,
    publish: Annotated[
        str | None,
        Option(metavar="ENDPOINT", help=f"ZeroMQ endpoint to bind. [default: {DEFAULT_ENDPOINT}]"),
    ] = None,
    output_format: options.Format = OutputFormat.table,
    channel: options.Channel = None,
    track: options.Track = None,
    gain: options.Gain = None,
    rate: options.Rate = None,
    channels: options.Channels = None,
    encoding: options.Encoding = None,
    config: options.Config = None,
) -> None:
    """Detect in a live source, print the hits and publish them over ZeroMQ."""
    settings = options.load_command_settings(
        config, keywords=keywords, model=model, threshold=threshold, publish=publish
    )
    stream_settings = options.get_stream_settings(
        settings,
        source,
        channel=channel,
        track=track,
        gain_db=gain,
        rate=rate,
        channels=channels,
        encoding=encoding,
        labels=labels,
        threshold=threshold,
        thresholds=None if threshold is None else {},  # --threshold applies to every label
    )
    spotter = Spotter.from_settings(settings)
    name = source if source in settings.streams else ""
    listener = Listener(stream_settings, spotter, name=name, zone=settings.zone)
    stream_names = list(dict.fromkeys([*settings.streams, listener.name]))
    zeromq = resolve_output_filter("zeromq", settings.zeromq, stream_names, spotter.models.labels)
    printer = HitPrinter(HitFormatter(output_format, zone=settings.zone, live=True))
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda *_: listener.stop())
    has_started = False
    with Publisher(settings.publish, zeromq) as publisher, show_level_meter(listener.health):
        for message in listener:
            publisher.publish(message)
            if isinstance(message, Hit):
                printer.print(message)
            elif message.state == "up" and not has_started:
                names = ", ".join(listener.spotter.labels)
                print_message(f"Listening to {listener.name} for {names}.")
                print_message(f"Publishing on {publisher.endpoint}.")
                has_started = True


def watch(
    endpoint: Annotated[
        str | None, Argument(help=f"ZeroMQ endpoint to connect to. [default: {DEFAULT_ENDPOINT}]")
    ] = None,
    after: Annotated[
        int | None,
        Option(min=0, metavar="SEQ", help="First fetch the monitor's hits after this seq."),
    ] = None,
    output_format: options.Format = OutputFormat.table,
    config: options.Config = None,
) -> None:
    """Print published hits, and fetch missed ones from a monitor's journal."""
    settings = options.load_command_settings(config, publish=endpoint)
    printer = HitPrinter(HitFormatter(output_format, zone=settings.zone, live=True))
    heartbeats = HeartbeatTracker()
    with Subscriber(settings.publish, after=after, settings=settings.zeromq) as subscriber:
        print_message(f"Watching {settings.publish}.")
        while True:
            try:
                message = subscriber.receive(timeout_s=1)
            except MessageError as error:
                print_error(error)
                continue
            for line in heartbeats.update(message, subscriber.lost_count):
                print_message(line)
            if isinstance(message, Hit):
                printer.print(message)


def devices(config: options.Config = None) -> None:
    """List the microphones, by the names that `listen` accepts."""
    options.load_command_settings(config)
    input_devices = list_input_devices()
    if not input_devices:
        print_message("No microphone was found.")
    for device in input_devices:
        default_marker = ", default" if device.default else ""
        details = f"{device.rate_hz} Hz, channels: {device.channels}{default_marker}"
        print(escape_control_characters(f"{MICROPHONE_PREFIX}{device.name}  ({details})"))
