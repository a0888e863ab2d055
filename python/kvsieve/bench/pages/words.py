"""What all blocks of the pages share."""

import re

NOTHING = "Not measured."
LEVEL = 0.995  # a speed-up from here on is shown as 1.00x or more


def text(words: str) -> str:
    """What a results file says can start no markup, and end no cell."""
    return re.sub(r"[^\w .,:;'=%+~/()@-]", "?", words)


def code(name: str) -> str:
    return f"`{text(name)}`"
