"""Network utilities: address checks, retry delays and error descriptions."""

import ipaddress
import ssl

lazy import httpx2

REFUSED_CREDENTIALS_MESSAGE = "the server refused the user name or password"


class ExponentialBackoff:
    """Produces retry delays that double from `initial_s` up to `max_s`."""

    def __init__(self, *, initial_s: float, max_s: float) -> None:
        self._initial_s = initial_s
        self._max_s = max_s
        self.reset()

    def reset(self) -> None:
        self._delay_s = self._initial_s

    def next_delay_s(self) -> float:
        """Return the delay before the next attempt, and double the one after it."""
        delay_s = self._delay_s
        self._delay_s = min(2 * delay_s, self._max_s)
        return delay_s


def parse_ip_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    """Parse `host` as an IP address; return None for a host name."""
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def is_loopback(host: str) -> bool:
    """Return whether `host` is `localhost` or a loopback address, with or without brackets."""
    if host == "localhost":
        return True
    address = parse_ip_address(host.removeprefix("[").removesuffix("]"))
    return address is not None and address.is_loopback


def describe_error(error: Exception) -> str:
    """Describe a network error without its URL, which may contain a password."""
    match error:
        case httpx2.HTTPStatusError(response=response) if response.status_code in (401, 403):
            return REFUSED_CREDENTIALS_MESSAGE
        case httpx2.HTTPStatusError(response=response):
            return f"the server answered {response.status_code}"
        case httpx2.TimeoutException() | TimeoutError():
            return "the server did not answer in time"
        case ssl.SSLCertVerificationError():
            return f"its certificate is not trusted ({error.verify_message}): see ca_file"
        case OSError(strerror=str(description)):
            return description
    cause = error.__cause__ or error.__context__
    if isinstance(cause, Exception):
        return describe_error(cause)
    return f"failed ({type(error).__name__})"
