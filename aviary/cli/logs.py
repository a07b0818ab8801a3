"""`aviary logs` and `audit`."""

import json
import time
from contextlib import suppress

from aviary.cli.connect import connect
from aviary.cli.console import say, say_json, say_table
from aviary.service.control import ReadAudit, ReadLogs
from aviary.service.history import MOST_LINES

_PAGE = 1000


def show_logs(model: str, limit: int, address: str | None, *, follow: bool) -> None:
    """Print a model's last `limit` log lines, and with `follow` new ones until interrupted."""
    (control, _), mark = connect(address), 0
    with suppress(KeyboardInterrupt):
        while True:
            mark, lines = control.run(ReadLogs(model, MOST_LINES if mark else min(limit, MOST_LINES), mark))
            for line in lines:
                say(line)
            if not follow:
                return
            time.sleep(1)


def show_audit(limit: int, address: str | None, *, as_json: bool) -> None:
    """Print the last `limit` entries of the audit log."""
    control, _ = connect(address)
    entries = page = control.run(ReadAudit(min(limit, _PAGE)))
    while len(page) == _PAGE and len(entries) < limit:
        page = control.run(ReadAudit(min(limit - len(entries), _PAGE), page[-1]["id"]))
        entries = [*entries, *page]
    if as_json:
        return say_json({"audit": entries})
    rows = []
    for entry in reversed(entries):
        details = {name: value for name, value in entry["details"].items() if value}
        rows.append(
            [*(entry[name] for name in ("time", "actor", "action", "subject")), json.dumps(details)[1:-1]]
        )
    return say_table(("Time", "Who", "Action", "Of", "Details"), rows)
