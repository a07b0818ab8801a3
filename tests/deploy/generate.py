"""Writes the files that are generated from the code: `make generated`."""

import re

import typer.main

from aviary.cli.main import app
from tests.support.manifests import print_manifest
from tests.support.paths import ROOT

# With a size for the disk, a manifest is the same where its checkpoint cannot be read.
MANIFESTS = {"cpu": [], "gpu": ["--disk-gib", "32"], "sharded": ["--disk-gib", "160"]}


def manifest(name):
    return print_manifest(ROOT / f"deploy/kuberay/models/{name}.yaml", flags=MANIFESTS[name]).stdout


def _cell(text):
    return " ".join(str(text).split()).replace("|", "\\|")


def _describe_command(words, command):
    lines = [f"## {' '.join(words)}", "", _cell(command.help), ""]
    shown = [each for each in command.params if not getattr(each, "hidden", False)]
    lines += ["| Flag | Default | Meaning |", "|---|---|---|"] if shown else []
    for each in shown:
        names = each.opts if each.param_type_name == "option" else [each.name.upper()]
        default = (
            "Required"
            if each.required
            else ""
            if each.default in (None, False, "", ())
            else f"`{each.default}`"
        )
        variable = f" Also `{each.envvar}`." if each.envvar else ""
        lines.append(
            f"| {', '.join(f'`{name}`' for name in names)} | {default} | {_cell(each.help or '')}{variable} |"
        )
    return [*lines, ""] if shown else lines


def _describe_commands(words, group):
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from _describe_commands([*words, name], command)
        elif name != "serve" and not command.hidden:  # That is `run` again.
            yield from _describe_command([*words, name], command)


def commands_page():
    head = ["# Commands and flags", "", "`make generated` writes this page from the commands' own help.", ""]
    return "\n".join([*head, *_describe_commands(["aviary"], typer.main.get_command(app))])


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
        '<text x="16" y="24" font-weight="bold">Tokens a second: SmolLM2-360M on two Intel Xeon cores</text>'
    )
    return "\n".join(
        [head, '<rect width="100%" height="100%" rx="8" fill="#fff"/>', title, *shapes, "</svg>", ""]
    )


PAGES_FROM_CODE = {"docs/commands.md": commands_page, "docs/speed.svg": speed_chart}

if __name__ == "__main__":
    for name in MANIFESTS:
        (ROOT / f"deploy/kuberay/{name}.yaml").write_text(manifest(name))
    for name, write in PAGES_FROM_CODE.items():
        (ROOT / name).write_text(write())
