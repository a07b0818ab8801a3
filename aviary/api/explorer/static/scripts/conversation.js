// A conversation as plain data, which is also how it is stored, and the requests that it makes.
//
// It has `rounds`. A round is a message, the `answers` to it and a `ballot`. The rounds before a round's `since`
// were left out of its requests, to make room. So were the images before an answer's `imagesSince`, which the
// conversation remembers for each model.

// crypto.randomUUID exists only on secure pages.
export const newId = () => Array.from(crypto.getRandomValues(new Uint32Array(4)), (part) => part.toString(36)).join("-");

export const newConversation = (view, owner) => ({ id: newId(), view, owner, since: 0, rounds: [] });

export function newAnswer(conversation, { model, name, lane, task }, settings) {
  const imagesSince = conversation.imagesSince?.[model] ?? 0;
  const measures = { tokens: 0, firstTokenS: null, tokensPerS: null, woke: false };
  return { model, name, lane, task, settings, imagesSince, text: "", reasoning: "", calls: [], ending: "", failure: null, ...measures };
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

// Returns the rounds whose images may be why an answer failed, and that it could go on without.
// A refused message is not among them: it is back in the box, where its own images can be removed.
export function blamedImages(conversation, round, { failure, imagesSince = 0 }) {
  const isTooMuch = failure?.status === 413 || failure?.code === "context_length_exceeded";
  if (!isTooMuch && !(failure?.status === 400 && /\bimages?\b/i.test(failure.message))) return [];
  const end = conversation.rounds.indexOf(round) + (isRefused(round) ? 0 : 1);
  return conversation.rounds.slice(Math.max(round.since, imagesSince), end).filter(({ images }) => images.length);
}

// Each model goes on from its own answers. One that joins later takes over its lane's, or else the first's.
export function requestFor(conversation, round, { model, lane, task, imagesSince = 0, settings: { system, sampling, tools } }) {
  if (task === "complete") return { path: "completions", body: { model, prompt: round.prompt, ...sampling } };
  const messages = system ? [{ role: "system", content: system }] : [];
  for (const each of conversation.rounds.slice(round.since, conversation.rounds.indexOf(round) + 1)) {
    const content = conversation.rounds.indexOf(each) < imagesSince ? each.prompt : contentOf(each);
    const results = messages.at(-1)?.tool_calls?.map(({ id }) => ({ role: "tool", tool_call_id: id, content }));
    messages.push(...(results ?? [{ role: "user", content }]));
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
