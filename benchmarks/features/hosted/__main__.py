"""Loads a model, and calls its functions for the parent process, with a line of JSON each way.

The arguments are a loader, as MODULE.FUNCTION, and its own arguments as a JSON list. A loader returns
functions by name, and the first message lists those names.
"""

import json
import os
import pkgutil
import signal
import sys
import traceback


def main():
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # What libraries print goes to the log.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    functions = pkgutil.resolve_name(f"{__package__}.{sys.argv[1]}")(*json.loads(sys.argv[2]))
    print(json.dumps({"result": list(functions)}), file=replies, flush=True)
    for line in sys.stdin:
        name, arguments = json.loads(line)
        try:
            message = {"result": functions[name](*arguments)}
        except Exception as error:
            traceback.print_exc()
            message = {"error": repr(error)}
        print(json.dumps(message), file=replies, flush=True)


if __name__ == "__main__":
    main()
