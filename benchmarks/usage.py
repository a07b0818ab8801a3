"""Time the usage routes over a year of 1,000 keys, and how long they hold up /health.

PYTHONPATH=. python benchmarks/usage.py [--ray]

The year is written as `usage-v1`, as an upgraded service finds it.
"""

import json
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from pathlib import Path
from statistics import median

from aviary.config.service import ApiKey, digest_key
from tests.support.checkpoints import make_tiny
from tests.support.engines import model_file
from tests.support.service import Service

KEYS, MODELS, DAYS, ROUNDS = 1000, 3, 365, 9
TODAY = datetime.now(UTC).date()


def write_year(folder):
    folder.mkdir(parents=True)
    tenants = [ApiKey(digest=digest_key(f"key-{number}".encode())).tenant for number in range(KEYS)]
    for back in range(DAYS):
        rows = [
            [tenant, f"key-{number}", f"model-{model}", 100 + back, 90_000 + number, 40_000, 9_000]
            for number, tenant in enumerate(tenants)
            for model in range(MODELS)
        ]
        (folder / f"{TODAY - timedelta(back)}.run{back // 30}.json").write_text(json.dumps(rows))


def timed(http, path):
    began = time.perf_counter()
    response = http.get(path).raise_for_status()
    return time.perf_counter() - began, response


def measure(name, http, path, probe, rounds=ROUNDS):
    """Time it alone, and then once more beside a stream of probes."""
    times = [timed(http, path) for _ in range(rounds)]
    with ThreadPoolExecutor(1) as thread:
        asking, waits = thread.submit(timed, http, path), []
        while not (waits and asking.done()):
            waits.append(timed(probe, "/health")[0])
            time.sleep(0.005)
    rows, seconds = len(times[0][1].json()["data"]), median(each for each, _ in times)
    print(
        f"{name}: {rows:,} rows in {1000 * seconds:.0f} ms; /health took at most {1000 * max(waits):.0f} ms"
    )


def main(scratch):
    write_year(scratch / "data/aviary/usage-v1")
    (scratch / "tiny").mkdir()
    flags = [] if "--ray" in sys.argv else ["--embedded"]
    with Service(scratch, {"AVIARY_API_KEY": "key-7", "AVIARY_ADMIN_KEY": "admin"}) as service:
        service.start(model_file(make_tiny(scratch / "tiny")), flags=flags)
        own, probe, year = service.api(key="key-7").http, service.api().http, TODAY - timedelta(DAYS)
        print(
            f"the first answer, which waits for the index: {timed(own, f'/v1/usage?since={year}')[0]:.1f} s"
        )
        measure("one key's year", own, f"/v1/usage?since={year}", probe)
        measure("everyone's 31 days", service.admin(), f"/usage?since={TODAY - timedelta(30)}", probe)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
