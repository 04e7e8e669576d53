import re

import pytest


@pytest.fixture(scope="session")
def reply_with_range():
    """Return a function that answers a request with the range of `content` that it asks for."""

    def reply(request, content):
        first, last = re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers["Range"]).groups()
        part = content[int(first) : int(last or len(content)) + 1]
        content_range = f"bytes {first}-{int(first) + len(part) - 1}/{len(content)}"
        request.reply(206, part, Content_Range=content_range, Content_Length=len(part))

    return reply
