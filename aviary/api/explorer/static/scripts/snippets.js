// A request as a curl command or a Python program, and the dialog that shows them.

import { hasKey, root } from "./api.js";
import { copyText } from "./dom.js";

const EXTENSIONS = ["top_k", "repetition_penalty"]; // OpenAI's client takes these only in extra_body.
const LONGEST_ARGUMENT = 8000; // Systems limit an argument's length, so a longer body goes to standard input.

const shellQuoted = (text) => `'${text.replaceAll("'", `'\\''`)}'`;

const PYTHON_WORDS = new Map([[true, "True"], [false, "False"], [null, "None"]]);

// JSON's strings, numbers, lists and objects are Python's too. A list of objects gets a line for each.
function literal(value, words, indent = "") {
  if (typeof value !== "object" || value === null) return words?.get(value) ?? JSON.stringify(value);
  if (!Array.isArray(value)) {
    return `{${Object.entries(value).map(([name, item]) => `${JSON.stringify(name)}: ${literal(item, words)}`).join(", ")}}`;
  }
  const items = value.map((item) => literal(item, words));
  if (!indent || typeof value[0] !== "object") return `[${items.join(", ")}]`;
  return `[\n${items.map((item) => indent + indent + item).join(",\n")}\n${indent}]`;
}

function curl({ path, body }) {
  const fields = Object.entries(body).map(([name, value]) => `  "${name}": ${literal(value, null, "  ")}`);
  const json = `{\n${fields.join(",\n")}\n}`;
  return [
    `curl ${shellQuoted(`${root}v1/${path}`)}`,
    "-H 'Content-Type: application/json'",
    ...(hasKey() ? ['-H "Authorization: Bearer $AVIARY_API_KEY"'] : []),
    json.length > LONGEST_ARGUMENT ? `--data-binary @- <<'END'\n${json}\nEND\n` : `-d ${shellQuoted(json)}`,
  ].join(" \\\n  ");
}

function python({ path, body }) {
  const entries = Object.entries(body);
  const fields = entries.filter(([name]) => !EXTENSIONS.includes(name));
  const extras = entries.filter(([name]) => EXTENSIONS.includes(name));
  if (extras.length) fields.push(["extra_body", Object.fromEntries(extras)]);
  const key = hasKey() ? 'os.environ["AVIARY_API_KEY"]' : '"none"';
  return [
    ...(hasKey() ? ["import os", ""] : []),
    "from openai import OpenAI",
    "",
    `client = OpenAI(base_url=${literal(`${root}v1`)}, api_key=${key})`,
    `stream = client.${path.replace("/", ".")}.create(`,
    ...fields.map(([name, value]) => `    ${name}=${literal(value, PYTHON_WORDS, "    ")},`),
    "    stream=True,",
    ")",
    "for chunk in stream:",
    `    print(chunk.choices[0].${body.messages ? 'delta.content or ""' : "text"}, end="", flush=True)`,
  ].join("\n");
}

const dialog = document.getElementById("code-dialog");
const [form, listing] = [dialog.querySelector("form"), dialog.querySelector("pre")];
const { language, copy, close } = form.elements;
let shown;

function render() {
  listing.textContent = { curl, python }[language.value](shown);
  copy.textContent = "Copy";
}

dialog.addEventListener("close", () => dialog.open || listing.replaceChildren());
form.addEventListener("change", render);
form.addEventListener("submit", (event) => event.preventDefault());
close.addEventListener("click", () => dialog.close());
copy.addEventListener("click", async () => {
  copy.textContent = (await copyText(listing.textContent)) ? "Copied" : "Could not copy";
});

export function showCode(request) {
  shown = request;
  dialog.querySelector(".hint").hidden = !hasKey();
  render();
  dialog.showModal();
}
