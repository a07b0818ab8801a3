// A conversation as plain data, which is also how it is stored, and the requests that it makes.
//
// It has `rounds`. A round is a message, the `answers` to it and a `ballot`. The rounds before a round's `since`
// were left out of its requests, to make room.

// crypto.randomUUID exists only on secure pages.
export const newId = () => Array.from(crypto.getRandomValues(new Uint32Array(4)), (part) => part.toString(36)).join("-");

export const newConversation = (view, owner) => ({ id: newId(), view, owner, since: 0, rounds: [] });

export function newAnswer({ model, name, lane, task }, settings) {
  const measures = { tokens: 0, firstTokenS: null, tokensPerS: null, woke: false };
  return { model, name, lane, task, settings, text: "", reasoning: "", calls: [], ending: "", failure: null, ...measures };
}

export const saysSomething = (answer) => answer.text !== "" || answer.calls.length > 0;

// The service would not take the message, so it is no part of the conversation.
export const isRefused = (round) => round.answers.every(({ failure }) => [400, 413].includes(failure?.status));

export function textOf({ rounds }) {
  return rounds.flatMap(({ prompt, answers }) => [prompt, ...answers.map((answer) => answer.text)]).join("\n");
}

// Whether an answer failed for what came before its message, more than for the message.
export function isFull(conversation, round, { failure }) {
  const earlier = conversation.rounds.slice(round.since, conversation.rounds.indexOf(round));
  return failure?.code === "context_length_exceeded" && textOf({ rounds: earlier }).length > round.prompt.length;
}

// Each model goes on from its own answers. One that joins later takes over its lane's, or else the first's.
export function requestFor(conversation, round, { model, lane, task, settings: { system, sampling, tools } }) {
  if (task === "complete") return { path: "completions", body: { model, prompt: round.prompt, ...sampling } };
  const messages = system ? [{ role: "system", content: system }] : [];
  for (const each of conversation.rounds.slice(round.since, conversation.rounds.indexOf(round) + 1)) {
    const results = messages.at(-1)?.tool_calls?.map(({ id }) => ({ role: "tool", tool_call_id: id, content: contentOf(each) }));
    messages.push(...(results ?? [{ role: "user", content: contentOf(each) }]));
    const answer = each.answers.find((other) => other.model === model) ?? each.answers[lane] ?? each.answers[0];
    if (each !== round && saysSomething(answer)) messages.push(turnOf(answer));
  }
  return { path: "chat/completions", body: { model, messages, ...sampling, ...(tools && { tools }) } };
}

function contentOf({ prompt, images }) {
  const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
  return parts.length ? [...parts, { type: "text", text: prompt }] : prompt;
}

function turnOf({ text, calls }) {
  const made = calls.map(({ id, ...call }) => ({ id, type: "function", function: call }));
  return { role: "assistant", content: text, ...(made.length && { tool_calls: made }) };
}
