"""What metrics, the request log and traces cost on `chat`.

python benchmarks/observability.py HuggingFaceTB/SmolLM2-360M-Instruct [ROUNDS]

Two services take turns. One logs JSON, traces every request and is scraped every 5 s; the other has all of
that patched out. Their engines do the same work, with more noise than the cost, so the cost is the extra CPU
time of all other processes, as a share of the plain service's whole.
"""

import asyncio
import statistics
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import aiohttp
import psutil
from aiohttp import web

from aviary.bench.measure import connect
from aviary.bench.workloads import WORKLOADS
from tests.support.service import Service, free_port

SCRAPE_PERIOD_S = 5


@contextmanager
def running_service(model, env):
    with tempfile.TemporaryDirectory() as folder, Service(Path(folder), env) as service:
        yield service.start(model, flags=["--log-format", "json", "--state", folder])


def cpu_seconds(service):
    """Return the engine's, and that of the rest."""
    seconds = [0.0, 0.0]
    for process in service.processes():
        with suppress(psutil.Error):
            seconds["launchers.forker" not in "".join(process.cmdline())] += sum(process.cpu_times()[:2])
    return seconds


async def scrape(url):
    async with aiohttp.ClientSession(raise_for_status=True) as http:
        while True:
            async with http.get(f"{url}/metrics") as response:
                await response.read()
            await asyncio.sleep(SCRAPE_PERIOD_S)


async def measure(service, seed, *, observed):
    """Return tokens a second, and milliseconds of CPU a request: the engine's and the rest."""
    scraping = asyncio.create_task(scrape(service.url) if observed else asyncio.sleep(0))
    async with connect(service.url, None) as target:
        before = cpu_seconds(service)
        result = await target.measure(await target.only_model(), WORKLOADS["chat"], seed)
        await asyncio.sleep(1.5)  # For the last spans and lines.
        after = cpu_seconds(service)
    if result["failed"] or (scraping.done() and scraping.exception()):
        raise SystemExit(result["first_failure"] or "A scrape failed.")
    scraping.cancel()
    used = [1e3 * (end - start) / result["requests"] for start, end in zip(before, after, strict=True)]
    return result["output_tokens_per_s"], *used


async def main(model, rounds="5"):
    exports = []

    async def collect(request):
        exports.append(len(await request.read()))
        return web.Response()

    collector, port = web.Application(), free_port()
    collector.router.add_post("/v1/traces", collect)
    await (runner := web.AppRunner(collector)).setup()
    await web.TCPSite(runner, "127.0.0.1", port).start()
    environments = {
        "plain": {"PYTHONPATH": str(Path(__file__).absolute().with_name("unobserved"))},
        "observed": {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{port}",
            "OTEL_BSP_SCHEDULE_DELAY": "1000",
        },
    }
    results = {name: [] for name in environments}
    with ExitStack() as running:
        services = {
            name: running.enter_context(running_service(model, env)) for name, env in environments.items()
        }
        for number in range(int(rounds) + 1):
            for name in sorted(services, reverse=number % 2):
                results[name].append(await measure(services[name], number, observed=name == "observed"))
    await runner.cleanup()
    if not exports:
        raise SystemExit("No trace arrived.")
    print("medians    tokens/s  engine ms/request  other ms/request")
    medians = {}
    for name, measured in results.items():  # The first round only warms up.
        medians[name] = [statistics.median(column) for column in zip(*measured[1:], strict=True)]
        print("{:9} {:9.1f} {:18.1f} {:17.2f}".format(name, *medians[name]))
    extra, whole = medians["observed"][2] - medians["plain"][2], sum(medians["plain"][1:])
    print(f"cost: {extra:.2f} ms a request, {extra / whole:.2%} of the CPU time")


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
