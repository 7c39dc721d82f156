import { expect, test } from "vitest";
import { reach } from "./remote-support.ts";
import { scriptedServer } from "./scripted-server.ts";

const ROUTE = "/mii/gpt2-mii-deployment";
const REPLY = { generated_text: " there", prompt_length: 2, generated_length: 4, finish_reason: "length" };

/** Answers as MII's Flask gateway does. */
function gateway(reply = [REPLY]) {
  return scriptedServer((response, { url, body }) => {
    if (url === "/healthz") response.end("ok");
    else if (url !== ROUTE) response.writeHead(404).end("<p>The requested URL was not found on the server.</p>");
    else response.writeHead(body ? 200 : 405).end(JSON.stringify(reply));
  });
}

test("a bare URL needs the deployment's name, or its model's", async () => {
  const { url, requests } = await gateway();
  await expect(reach(url)).rejects.toThrow("MII does not list its deployments");
  for (const model of ["gpt2", "gpt2-mii-deployment"]) {
    const generation = { temperature: 0, topK: 0, stop: ["x"], extraBody: { ignore_eos: null, max_length: 9 } };
    const { send } = await reach(url, { endpoint: { model }, generation });
    expect(await send()).toMatchObject({ outcome: "completed", text: " there", inputTokens: 2, outputTokens: 4 });
    expect(requests.at(-1).body).toEqual({
      prompts: ["Hi"],
      max_new_tokens: 4,
      do_sample: false,
      stop: "x",
      max_length: 9,
    });
  }
});

test.each([
  [{ stop: ["a", "b"] }, "one stop string"],
  [{ stopTokenIds: [1] }, "no stop token"],
  [{ extraBody: { stop: ["a"] } }, "no list"],
])("%j is refused before anything is sent", async (generation, words) => {
  const { url, requests } = await gateway();
  await expect(reach(url + ROUTE, { generation })).rejects.toThrow(words);
  expect(requests.filter(({ body }) => body)).toEqual([]);
});

test("a reply of another shape is no success", async () => {
  const { send } = await reach((await gateway({ message: "Internal error" })).url + ROUTE);
  expect((await send()).error).toEqual({ cause: "malformed", message: expect.stringContaining("Internal error") });
});
