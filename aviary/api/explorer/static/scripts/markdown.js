// The Markdown that models write, as elements. markdown-it parses it, and its tokens never become HTML text.

import { copyButton, h, isFollowed, link } from "./dom.js";
import markdownIt from "./markdown-it.js";

const MAX_DEPTH = 24;

const parser = markdownIt({ html: false, linkify: true, maxNesting: MAX_DEPTH });
parser.validateLink = isFollowed;
parser.linkify.set({ fuzzyLink: false, fuzzyEmail: false }); // "setup.py" is not an address.

export function renderMarkdown(text) {
  const tokens = parser.parse(text, {});
  // The parser drops what lies deeper.
  if (tokens.some((token) => token.level >= MAX_DEPTH - 1)) return [h("p", {}, text)];
  return [...build(tokens).children];
}

function build(tokens) {
  const open = [document.createDocumentFragment()];
  for (const [index, token] of tokens.entries()) {
    if (token.nesting < 0) open.pop();
    else if (token.nesting === 0) open.at(-1).append(leaf(token));
    else if (isCode(tokens, index)) open.push(keepMarks(open.at(-1), token, tokens[index + 1]));
    else open.push(open.at(-1).appendChild(container(token)));
  }
  return open[0];
}

// Models write __init__ and a*b*c without backticks.
function isCode(tokens, index) {
  const [before, { markup }, inner, close, after] = [-1, 0, 1, 2, 3].map((step) => tokens[index + step]);
  if (inner.type !== "text" || close?.nesting !== -1 || !/^\w+$/.test(inner.content)) return false;
  return markup === "__" || (markup === "*" && /\w$/.test(before?.content ?? "") && /^\w/.test(after?.content ?? ""));
}

function keepMarks(parent, { markup }, inner) {
  inner.content = markup + inner.content + markup;
  return parent;
}

function container(token) {
  if (token.type === "link_open") return link(token.attrGet("href")) ?? h("span");
  if (token.type === "heading_open") return h(`h${Math.min(Number(token.tag[1]) + 2, 6)}`);
  const side = token.attrGet("style")?.replace("text-align:", "");
  return h(token.tag === "s" ? "del" : token.tag, { start: token.attrGet("start"), class: side });
}

function leaf(token) {
  switch (token.type) {
    case "inline":
      return build(token.children);
    case "fence":
    case "code_block":
      return codeBlock(token.content.replace(/\n$/, ""), token.info.trim().split(/\s/)[0]);
    case "code_inline":
      return h("code", {}, token.content);
    case "image": // Loading it would tell its host what the model has read.
      return link(token.attrGet("src"), token.content || token.attrGet("src")) ?? token.content;
    case "hr":
      return h("hr");
    case "softbreak":
    case "hardbreak":
      return "\n";
    default:
      return token.content;
  }
}

function codeBlock(text, language) {
  const caption = h("figcaption", {}, h("span", {}, language), copyButton("Copy code", () => text));
  return h("figure", {}, caption, h("pre", {}, h("code", {}, text)));
}
