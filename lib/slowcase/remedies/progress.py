"""Show how far a long search has got."""

import sys
import time

from slowcase.racing.progress import is_interactive


class Progress:
    """Says what is being done, and how long all has taken."""

    def __init__(self) -> None:
        self.began = time.monotonic()

    def say(self, words: str) -> None:
        """Show one line."""
        minutes, seconds = divmod(int(time.monotonic() - self.began), 60)
        # JupyterLab paints stderr red.
        print(
            f"[{minutes}:{seconds:02}] {words}",
            file=sys.stdout if is_interactive() else sys.stderr,
            flush=True,
        )
