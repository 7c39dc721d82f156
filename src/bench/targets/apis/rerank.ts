// The rerank API of Cohere and Jina, which vLLM and llama.cpp also serve.
import { type Fields, objectsIn } from "../../../json.ts";
import type { Inputs } from "../../datasets/conversation.ts";
import type { ResponseListener } from "../protocol.ts";
import type { ApiCodec } from "./codec.ts";

function read(json: unknown, listener: ResponseListener): void {
  // Voyage calls the list `data`, and SGLang sends it bare.
  const { id, data = json, results = data, usage, meta } = json as Fields;
  if (!Array.isArray(results)) throw new Error("No list of results");
  const { prompt_tokens, total_tokens } = Object(usage);
  listener.identify(id);
  listener.usage({ input: prompt_tokens ?? total_tokens ?? Object(meta).tokens?.input_tokens });
  listener.results(objectsIn(results).filter((each) => Number.isFinite(each.relevance_score ?? each.score)).length);
}

export const RERANK: ApiCodec = {
  promptFields: (prompt) => ({ query: (prompt as Inputs).query, documents: (prompt as Inputs).inputs }),
  expected({ documents, top_n }) {
    const { length } = Object(documents);
    return { results: typeof top_n === "number" && top_n > 0 ? Math.min(length, top_n) : length };
  },
  read,
};
