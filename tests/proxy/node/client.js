// Usage: node client.js BASE_URL IMAGE_URL. Prints, as JSON, each response as parsed by the official client.
import OpenAI from "openai";

const [baseURL, url] = process.argv.slice(2);
const client = new OpenAI({ baseURL, apiKey: "theirs", maxRetries: 0 });
const text = "What colour is this?";
const messages = [{ role: "user", content: [{ type: "image_url", image_url: { url } }, { type: "text", text }] }];
const input = [{ role: "user", content: [{ type: "input_image", image_url: url }, { type: "input_text", text }] }];

const { data: completion, response } = await client.chat.completions.create({ model: "m", messages }).withResponse();
const streamedCompletion = await client.chat.completions.stream({ model: "m", messages }).finalChatCompletion();
const apiError = await client.chat.completions.create({ model: "m", messages: [] }).catch((error) => error);

console.log(JSON.stringify({
  content: completion.choices[0].message.content,
  examples: response.headers.get("x-treeshot-examples"),
  streamed: [streamedCompletion.choices[0].message.content, streamedCompletion.usage.total_tokens],
  response: (await client.responses.create({ model: "m", input })).output_text,
  models: (await client.models.list()).data.map((model) => model.id),
  error: [apiError.status, apiError.type],
}));
