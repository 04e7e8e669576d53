"""Opens and closes a monitor's outputs as its configuration changes."""

import contextlib
import socket
from collections.abc import Callable, Iterator
from functools import partial

from streamspot.journal.outbox import Outbox
from streamspot.journal.reader import Journal
from streamspot.messages import Message, Status
from streamspot.monitor.config import ResolvedConfig, read_file_signature
from streamspot.outputs.delivery import CursorOutput
from streamspot.outputs.mqtt import MqttOutput
from streamspot.outputs.publisher import Publisher
from streamspot.outputs.webhooks import WebhookOutput
from streamspot.settings import MqttSettings, Settings, WebhookSettings
from streamspot.stream_config import list_label_names
from streamspot.util.errors import StreamspotError

type Output = Publisher | CursorOutput
# The key holds everything that an output depends on, so an unchanged key keeps the output open.
type _OutputFactories = dict[object, Callable[[], Output]]


class OutputSet:
    """The open outputs. A new configuration replaces only those whose settings changed.

    A cursor belongs to an output's name, so a corrected URL receives the undelivered messages.
    """

    def __init__(self, journal: Journal, outbox: Outbox, *, is_replay: bool) -> None:
        self._journal = journal
        self._outbox = outbox
        self._is_replay = is_replay
        self._factories: _OutputFactories = {}
        self._outputs: dict[object, Output] = {}

    def __iter__(self) -> Iterator[Output]:
        return iter(list(self._outputs.values()))  # a copy, since another thread may reconfigure

    def configure(self, config: ResolvedConfig) -> None:
        """Open and close outputs to match `config`. On failure, restore the previous ones."""
        factories = self._create_factories(config.settings)
        try:
            self._switch_outputs(factories)
        except StreamspotError:
            with contextlib.suppress(StreamspotError):
                self._switch_outputs(self._factories)
            raise
        self._factories = factories
        self._outbox.retain_cursors([output.name for output in self])
        for output in self:
            if isinstance(output, MqttOutput):
                streams = config.streams.values()
                output.update_streams(
                    {stream.name: list_label_names(stream.thresholds) for stream in streams}
                )

    def publish(self, message: Message) -> None:
        """Pass on what is not read from the outbox: all ZeroMQ messages, and MQTT's statuses."""
        for output in self:
            if isinstance(output, Publisher):
                output.publish(message)
            elif isinstance(output, MqttOutput) and isinstance(message, Status):
                output.update_status(message)

    def close(self) -> None:
        self._switch_outputs({})

    def _switch_outputs(self, factories: _OutputFactories) -> None:
        for key in self._outputs.keys() - factories.keys():  # first, to release their ports
            self._outputs.pop(key).close()
        for key, create_output in factories.items():
            if key not in self._outputs:
                self._outputs[key] = create_output()

    def _create_factories(self, settings: Settings) -> _OutputFactories:
        zeromq = settings.zeromq
        key_files = read_file_signature([zeromq.key, *zeromq.clients])
        history = self._journal.list_messages_after
        create_publisher = partial(Publisher, settings.publish, zeromq, history)
        factories: _OutputFactories = {(settings.publish, zeromq, key_files): create_publisher}
        if settings.mqtt:
            factories[settings.mqtt] = partial(self._create_mqtt_output, "MQTT", settings.mqtt)
        for name, webhook_settings in settings.webhooks.items():
            create_webhook = partial(self._create_webhook, f"webhook {name}", webhook_settings)
            factories[name, webhook_settings] = create_webhook
        return factories

    def _create_mqtt_output(self, name: str, settings: MqttSettings) -> Output:
        return MqttOutput(
            name,
            settings,
            self._outbox.open_cursor(name),
            instance_name=f"{socket.gethostname()}:{self._journal.path.absolute()}",
            is_replay=self._is_replay,
        )

    def _create_webhook(self, name: str, settings: WebhookSettings) -> Output:
        return WebhookOutput(name, settings, self._outbox.open_cursor(name))
