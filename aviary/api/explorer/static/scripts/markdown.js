// The Markdown that models write, as elements. HTML in it stays text, and an image becomes a link.

import { copyButton, h, link } from "./dom.js";

const MAX_DEPTH = 8;
const MAX_COLUMNS = 32;

const FENCE = /^( {0,3})(`{3,20}(?!.*`)|~{3,})[ \t]*([\w+#.-]*)/;
const HEADING = /^ {0,3}(#{1,6})[ \t]+(.*)/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)])[ \t]+/;
const STARTS = [FENCE, HEADING, RULE, QUOTE, ITEM];

// Every span has a longest length, so that unclosed marks cannot make a long answer slow.
const SPAN = new RegExp(
  [
    /\\(?<escaped>[\\`*_~|[\]<>#])/,
    /(?<!`)(?<ticks>`{1,3})(?!`)(?<code>.{1,1000}?)(?<!`)\k<ticks>(?!`)/,
    /!?\[(?<label>[^[\]\n]{0,300})\]\((?<address>(?:[^\s()]|\([^\s()]{0,100}\)){1,1000})(?: "[^"\n]{0,300}")?\)/,
    /(?<bare>\bhttps?:\/\/(?:[^\s<>()"`*]|\([^\s<>()"`*]{0,100}\)){0,1000}(?:[\w/=]|\([^\s<>()"`*]{0,100}\)))/,
    /(?<!\w)(?<mark>\*{1,3}|~~)(?![\s*~])(?<marked>.{1,1000}?)(?<![\s*])\k<mark>(?!\*)/,
    /(?<!\w)(?<bar>_{1,3})(?![\s_])(?<barred>.{1,1000}?)(?<![\s_])\k<bar>(?!\w)/,
  ]
    .map((part) => part.source)
    .join("|"),
  "g",
);

export function renderMarkdown(text) {
  return blocks(text.split(/\r\n?|\n/), 0);
}

function blocks(lines, depth) {
  if (depth > MAX_DEPTH) return [h("p", {}, lines.join("\n"))];
  const elements = [];
  let paragraph = [];
  const endParagraph = () => {
    if (paragraph.length) elements.push(h("p", {}, spans(paragraph.join("\n"), 0)));
    paragraph = [];
  };
  for (let at = 0; at < lines.length; ) {
    const found = lines[at].trim() && block(lines, at, depth);
    if (found || !lines[at].trim()) endParagraph();
    else paragraph.push(lines[at].trimEnd().replace(/^ (?=\S)/, "")); // Code may come without a fence.
    if (found) elements.push(found.element);
    at = found ? found.end : at + 1;
  }
  endParagraph();
  return elements;
}

// Returns the block that starts on a line and the index after it, or null for plain text.
function block(lines, at, depth) {
  const line = lines[at];
  const heading = HEADING.exec(line);
  if (heading) return { element: h(`h${Math.min(heading[1].length + 2, 6)}`, {}, spans(heading[2], 0)), end: at + 1 };
  if (FENCE.test(line)) return codeBlock(lines, at);
  if (RULE.test(line)) return { element: h("hr"), end: at + 1 };
  if (ITEM.test(line)) return list(lines, at, depth);
  if (QUOTE.test(line)) {
    const end = endOf(lines, at, (each) => QUOTE.test(each));
    const quoted = lines.slice(at, end).map((each) => each.replace(QUOTE, ""));
    return { element: h("blockquote", {}, blocks(quoted, depth + 1)), end };
  }
  return table(lines, at);
}

function endOf(lines, at, belongs) {
  while (at < lines.length && belongs(lines[at], at)) at++;
  return at;
}

const indentOf = (line) => line.length - line.trimStart().length;
const dedent = (line, width) => line.slice(Math.min(width, indentOf(line)));

function codeBlock(lines, at) {
  const [, indent, fence, language] = FENCE.exec(lines[at]);
  const closes = (text) => text.startsWith(fence) && !text.replaceAll(fence[0], "");
  const end = endOf(lines, at + 1, (line) => !closes(line.trim()));
  const text = lines.slice(at + 1, end).map((line) => dedent(line, indent.length)).join("\n");
  const caption = h("figcaption", {}, h("span", {}, language), copyButton("Copy code", () => text));
  return { element: h("figure", {}, caption, h("pre", {}, h("code", {}, text))), end: end + 1 };
}

function list(lines, at, depth) {
  const [, { length: indent }, first] = ITEM.exec(lines[at]);
  const element = first ? h("ol", { start: Number(first) }) : h("ul");
  for (let item; at < lines.length && (item = ITEM.exec(lines[at])); ) {
    if (Boolean(item[2]) !== Boolean(first) || RULE.test(lines[at])) break;
    const runsOn = (line, index) => lines[index - 1].trim() && !STARTS.some((start) => start.test(line));
    const end = endOf(lines, at + 1, (line, index) => !line.trim() || indentOf(line) > indent + 1 || runsOn(line, index));
    const inner = lines.slice(at + 1, end).map((line) => dedent(line, item[0].length));
    element.append(h("li", {}, blocks([lines[at].slice(item[0].length), ...inner], depth + 1)));
    at = end;
  }
  return { element, end: at };
}

function cellsOf(line) {
  return line.trim().replace(/^\||(?<!\\)\|$/g, "").split(/(?<!\\)\|/).map((cell) => cell.trim());
}

function table(lines, at) {
  if (!lines[at].includes("|") || !lines[at + 1]?.includes("|")) return null;
  const rules = cellsOf(lines[at + 1]);
  if (rules.length > MAX_COLUMNS || !rules.every((rule) => /^:?-+:?$/.test(rule))) return null;
  const sides = rules.map((rule) => rule.endsWith(":") && (rule.startsWith(":") ? "center" : "right"));
  const row = (line, tag) =>
    h("tr", {}, cellsOf(line).map((cell, index) => h(tag, { class: sides[index] }, spans(cell, 0))));
  const end = endOf(lines, at + 2, (line) => line.includes("|"));
  const body = lines.slice(at + 2, end).map((line) => row(line, "td"));
  return { element: h("table", {}, h("thead", {}, row(lines[at], "th")), h("tbody", {}, body)), end };
}

function spans(text, depth) {
  if (depth > MAX_DEPTH) return [text];
  const parts = [];
  let at = 0;
  for (const match of text.matchAll(SPAN)) {
    parts.push(text.slice(at, match.index), span(match.groups, depth + 1) ?? match[0]);
    at = match.index + match[0].length;
  }
  return [...parts, text.slice(at)];
}

function span({ escaped, code, label, address, bare, mark, marked, bar, barred }, depth) {
  if (escaped) return escaped;
  if (code) return h("code", {}, code);
  if (address) return link(address, label ? spans(label, depth) : address);
  if (bare) return link(bare, bare);
  if (bar === "__" && /^\w+$/.test(barred)) return null; // Python's __init__ is not bold.
  const [inner, width] = [spans(marked ?? barred, depth), (mark ?? bar).length];
  if (mark === "~~") return h("del", {}, inner);
  return width === 1 ? h("em", {}, inner) : h("strong", {}, width === 3 ? h("em", {}, inner) : inner);
}
