"""Text from a workflow or a server, made safe to print."""

import re

CONTROLS = r"\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069"  # all but tabs and line breaks


def printable(text: object) -> str:
    """Each character that would steer a terminal becomes its escape, such as \\x1b."""
    return re.sub(f"[{CONTROLS}]", lambda found: ascii(found[0])[1:-1], str(text).replace("\r\n", "\n"))
