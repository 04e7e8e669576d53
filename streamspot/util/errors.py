"""The exception hierarchy. Every message is written to be shown to a user unchanged."""


class StreamspotError(Exception):
    """The base class of every error that streamspot raises deliberately."""


class AudioError(StreamspotError):
    """A source cannot be opened or read, or its samples are invalid."""


class AuthenticationError(AudioError):
    """A source's server refused the credentials. Repeated attempts may lock the account."""


class SettingsError(StreamspotError):
    """A configuration file or an option is invalid."""


class StorageError(StreamspotError):
    """A stored file, such as a keyword, a model or a database, cannot be read or written."""


class ExampleError(StreamspotError):
    """The clips or labels given for enrollment, training or evaluation are invalid."""


class MessageError(StreamspotError):
    """An endpoint cannot be used, or a message cannot be delivered or decoded."""
