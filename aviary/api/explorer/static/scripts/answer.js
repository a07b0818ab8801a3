// Fills an answer from its stream, and times it.

import { fetchService, streamChunks } from "./api.js";

export async function streamAnswer(answer, request, signal, onChange) {
  const sent = performance.now();
  // The page's own list of models may be some seconds old.
  const isAsleep = ({ models }) => models.some(({ id, state }) => id === answer.model && state !== "ready");
  fetchService().then((service) => onChange((answer.woke = isAsleep(service))), () => {});
  let first;
  try {
    for await (const { choices, usage } of streamChunks(request, signal)) {
      const [choice, now] = [choices[0], performance.now()];
      answer.tokens = usage?.completion_tokens ?? answer.tokens;
      if (!choice) continue;
      first ??= { time: now, tokens: answer.tokens };
      answer.firstTokenS = (first.time - sent) / 1000;
      // Chunks that arrive together say nothing about the speed.
      if (answer.tokens > first.tokens && now - first.time > 20) {
        answer.tokensPerS = (1000 * (answer.tokens - first.tokens)) / (now - first.time);
      }
      extend(answer, choice);
      onChange();
    }
  } catch ({ message, status, code }) {
    if (signal.aborted) answer.ending = "stopped";
    else answer.failure = { message, status, code };
  }
}

function extend(answer, { text, delta, finish_reason: ending }) {
  answer.text += text ?? delta?.content ?? "";
  answer.reasoning += delta?.reasoning_content ?? "";
  for (const { index, id, function: part } of delta?.tool_calls ?? []) {
    const call = (answer.calls[index] ??= { id, name: "", arguments: "" });
    call.name += part.name ?? "";
    call.arguments += part.arguments ?? "";
  }
  answer.ending = ending ?? answer.ending;
}
