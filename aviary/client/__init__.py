"""The client code that `aviary.sdk` and the client commands share. It must stay quick to import."""

import sys

# httpx imports its own command line, and with it Rich and Pygments, which doubles its import time. It does
# without them if that import fails, so make it fail.
if "httpx" not in sys.modules:
    sys.modules["httpx._main"] = None  # type: ignore[assignment]
    import httpx  # noqa: F401

    del sys.modules["httpx._main"]
