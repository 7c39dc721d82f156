export const WEATHER = {
  type: "object",
  properties: { town: { type: "string", enum: ["Oslo", "Bergen"] }, days: { type: "integer", enum: [1, 2] } },
  required: ["town", "days"],
  additionalProperties: false,
};
export const TOOLS = [
  { type: "function", function: { name: "sky", description: "Tells the weather", parameters: WEATHER } },
];
export const JSON_FORMAT = { type: "json_schema", json_schema: { name: "weather", schema: WEATHER } };
export const CHAT_PROTOCOLS = ["openai-chat", "openai-responses", "anthropic"];

const call = (id, town) => ({ id, type: "function", function: { name: "sky", arguments: JSON.stringify({ town }) } });

/** An agent's conversation after two parallel tool calls. */
export const AGENT_MESSAGES = [
  { role: "system", content: "You report the weather." },
  { role: "user", content: [{ type: "text", text: "Where is it dry?" }] },
  { role: "assistant", content: null, tool_calls: [call("a", "Oslo"), call("b", "Bergen")] },
  { role: "tool", tool_call_id: "a", content: "dry" },
  { role: "tool", tool_call_id: "b", content: "wet" },
];
