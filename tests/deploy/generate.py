"""Writes the files that are generated from the code: `make generated`."""

import re

from tests.deploy import reference
from tests.support.manifests import print_manifest
from tests.support.paths import ROOT

# With a size for the disk, a manifest is the same where its checkpoint cannot be read.
MANIFESTS = {"cpu": [], "gpu": ["--disk-gib", "32"], "sharded": ["--disk-gib", "160"]}


def manifest(name):
    return print_manifest(ROOT / f"deploy/kuberay/models/{name}.yaml", flags=MANIFESTS[name]).stdout


def speed_chart():
    """From the first table of ratios in performance.md."""
    page = (ROOT / "docs/performance.md").read_text()
    rows = re.findall(
        r"^\| ([^|]+), `\w+` \| ([\d,.]+) \| (vLLM|llama\.cpp) ([\d,.]+) \|", page, re.MULTILINE
    )[:5]
    shapes = []
    for index, (name, own, peer, theirs) in enumerate(rows):
        top, rates = 44 + 50 * index, [float(each.replace(",", "")) for each in (own, theirs)]
        shapes.append(f'<text x="188" y="{top + 22}" text-anchor="end">{name}</text>')
        for bar, (label, colour) in enumerate(
            [(f"Aviary {own}", "#0b756c"), (f"{peer} {theirs}", "#b9b6ab")]
        ):
            width, y = round(330 * rates[bar] / max(rates)), top + 19 * bar
            shapes.append(f'<rect x="200" y="{y}" width="{width}" height="16" rx="3" fill="{colour}"/>')
            shapes.append(f'<text x="{206 + width}" y="{y + 13}">{label}</text>')
    size, style = (
        f'viewBox="0 0 660 {48 + 50 * len(rows)}" width="660"',
        'font-family="sans-serif" font-size="13"',
    )
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} {style} fill="#1d2526">'
    title = (
        '<text x="16" y="24" font-weight="bold">Tokens a second: SmolLM2-360M on two AMD Zen 5 cores</text>'
    )
    return "\n".join(
        [head, '<rect width="100%" height="100%" rx="8" fill="#fff"/>', title, *shapes, "</svg>", ""]
    )


PAGES_FROM_CODE = {
    "docs/reference/commands.md": reference.commands_page,
    "docs/reference/model-file.md": reference.model_file_page,
    "docs/reference/http.md": reference.http_page,
    "docs/reference/metrics.md": reference.metrics_page,
    "docs/speed.svg": speed_chart,
}

if __name__ == "__main__":
    for name in MANIFESTS:
        (ROOT / f"deploy/kuberay/{name}.yaml").write_text(manifest(name))
    for name, write in PAGES_FROM_CODE.items():
        (ROOT / name).write_text(write())
