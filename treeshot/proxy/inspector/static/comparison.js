// Run one search, then request the target's answers to the augmented prompt and the original prompt.

import { fetchJson } from "./api.js";

export const listModels = (targetKey, signal) =>
  fetchJson("v1/models", { headers: buildAuthHeaders(targetKey), signal })
    .then((body) => body.data.map((model) => model.id))
    .catch(() => []); // A target may not implement /v1/models.

/**
 * Set `search`, `augmented` and `baseline` on `comparison`, each to `{value, seconds}` or `{error}`, and yield between
 * them. The requests are sequential, so that contention for the model does not affect their timings.
 */
export async function* runComparison(comparison, signal) {
  const { question } = comparison;
  const originalRequest = await buildRequest(question, signal);
  const headers = {
    "x-treeshot-collection": encodeURIComponent(question.collection),
    "x-treeshot-rerank": encodeURIComponent(question.rerank),
    "x-treeshot-shots": question.shots,
    "x-treeshot-sources": question.sources.map(encodeURIComponent).join(","),
  };
  const options = { method: "POST", query: { images: "full" }, headers, body: originalRequest, signal };
  comparison.search = await timeRequest(fetchJson("treeshot/explain", options), signal);
  if (comparison.search.error) return;
  const augmentedRequest = comparison.search.value.request;
  comparison.isUnmodified = JSON.stringify(augmentedRequest.messages) === JSON.stringify(originalRequest.messages);
  yield;
  comparison.augmented = await timeRequest(fetchAnswer(augmentedRequest, question, signal), signal);
  yield;
  comparison.baseline = comparison.isUnmodified
    ? comparison.augmented
    : await timeRequest(fetchAnswer(originalRequest, question, signal), signal);
}

async function buildRequest({ text, images, systemPrompt, model, temperature, targetKey }, signal) {
  const imageParts = images.map((url) => ({ type: "image_url", image_url: { url } }));
  const content = images.length ? [...imageParts, ...(text ? [{ type: "text", text }] : [])] : text;
  return {
    model: model || (await listModels(targetKey, signal))[0],
    messages: [...(systemPrompt ? [{ role: "system", content: systemPrompt }] : []), { role: "user", content }],
    temperature: temperature === "" ? undefined : Number(temperature),
  };
}

/** With zero shots the proxy forwards `body` unmodified, so the target receives exactly the displayed prompt. */
async function fetchAnswer(body, { targetKey }, signal) {
  const headers = { "x-treeshot-shots": "0", ...buildAuthHeaders(targetKey) };
  const { choices, usage } = await fetchJson("v1/chat/completions", { method: "POST", headers, body, signal });
  if (!choices?.[0]?.message) throw new Error("the target's response has no choices[0].message");
  const [{ message, finish_reason }] = choices;
  const text = String(message.content ?? message.refusal ?? "").trim();
  return { text, isTruncated: finish_reason === "length", usage };
}

const buildAuthHeaders = (targetKey) => ({ authorization: targetKey && `Bearer ${targetKey}` });

async function timeRequest(promise, signal) {
  const startTime = performance.now();
  try {
    return { value: await promise, seconds: (performance.now() - startTime) / 1000 };
  } catch (error) {
    return signal.aborted ? { error, isCancelled: true } : { error };
  }
}
