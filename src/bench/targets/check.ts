import { InputError } from "../../errors.ts";
import type { Api } from "../apis.ts";
import { apiAt, apiOf, isPooling } from "../apis.ts";
import { type Failure, KEY_REFUSED } from "../record.ts";
import { withoutControls } from "../words.ts";
import type { BenchRequest, Workload } from "../workload/types.ts";
import { isAnthropic, keyAdvice, withAnthropicHeaders } from "./api-key.ts";
import { isOurChoice, type Search, serversAt } from "./discover.ts";
import type { Server } from "./protocol.ts";
import { type Remote, RemoteTarget } from "./remote.ts";
import { checkRouting, checkWorkload, listApis } from "./routing.ts";
import { describeUrl, publicUrl, redactor } from "./secrets.ts";
import type { Reply } from "./target.ts";

export interface Checked<W> {
  remote: Remote;
  workload: W;
  /** Warnings to show before the run. */
  notices: string[];
}

const CHECK_TOKENS = 16;
/** Fields that we add unasked, and what comes of going without each. Strict servers refuse them by name. */
const OPTIONAL_FIELDS = {
  ignore_eos: "answers may end before the asked length",
  stream_options: "it may not count tokens",
  max_tokens: "max_completion_tokens is sent in its place",
};
const UNKNOWN_FIELD = /unknown|unrecognized|unexpected|unsupported|not (supported|permitted|allowed)|extra/i;

async function sendOne(remote: Remote, request: BenchRequest): Promise<Reply> {
  const target = await RemoteTarget.open(remote, { keepText: false, inputSource: "workload" });
  try {
    return await (await target.prepare(request, new AbortController().signal))();
  } finally {
    await target.close();
  }
}

const isBadRequest = ({ cause }: Failure) => cause === "http-400" || cause === "http-422";

function isWrongRoute(failure: Failure): boolean {
  return /^http-(3\d\d|404|405|501)$/.test(failure.cause) || /chat[ _-]?template|template error/i.test(failure.message);
}

function refusedFields({ generation }: Remote, failure: Failure): [string, string][] {
  if (!isBadRequest(failure) || !UNKNOWN_FIELD.test(failure.message)) return [];
  return Object.entries(OPTIONAL_FIELDS).filter(
    ([name]) => failure.message.includes(name) && !(name in generation.extraBody),
  );
}

/** Sends the request, and again without any field of ours that the server refuses. */
async function check(first: Remote, request: BenchRequest) {
  const notices: string[] = [];
  // Anthropic refuses a limit below the budget for thinking.
  const outputTokens = Math.min(request.outputTokens, request.fields?.thinking ? Infinity : CHECK_TOKENS);
  for (let remote = first; ; ) {
    const reply = await sendOne(remote, { ...request, outputTokens });
    const failure = reply.outcome === "failed" ? reply.error : undefined;
    const refused = failure && apiOf(remote.server.protocol) ? refusedFields(remote, failure) : [];
    if (refused.length === 0) return { remote, notices, failure, reply };
    notices.push(...refused.map(([name, effect]) => `The server refuses ${name}, so ${effect}.`));
    const extraBody = { ...remote.generation.extraBody, ...Object.fromEntries(refused.map(([name]) => [name, null])) };
    remote = { ...remote, generation: { ...remote.generation, extraBody } };
  }
}

/** Checks the workload's first request, and a plain one too if that went without `ignore_eos`. */
async function checkServer(given: Remote, request: BenchRequest, datasetApis: Api[]) {
  const { server, generation } = given;
  const apis = listApis(server, datasetApis);
  const notices: string[] = [];
  if (server.unstreamed && generation.stream)
    notices.push(`${publicUrl(server.url)} answers in one piece, so this run is not streamed.`);
  if (apis.includes("messages") && generation.ignoreEos)
    notices.push("The Messages API has no ignore_eos, so answers may end before the asked length.");
  const stream = generation.stream && !server.unstreamed && !(apis.length > 0 && apis.every(isPooling));
  const first = await check({ ...given, generation: { ...generation, stream } }, request);
  const plainApi = apis.find((each) => each !== "messages" && !isPooling(each));
  const wentWithout = first.reply.mayStop || first.reply.inputs !== undefined;
  if (first.failure || !wentWithout || !plainApi || !generation.ignoreEos)
    return { ...first, notices: [...notices, ...first.notices] };
  const fields = { model: request.fields?.model };
  const plain = { ...request, api: plainApi, prompt: "Hello", fields, outputTokens: CHECK_TOKENS };
  const second = await check(first.remote, plain);
  return { ...first, remote: second.remote, notices: [...notices, ...first.notices, ...second.notices] };
}

/** Anthropic's API needs headers of its own, even to list the models. */
function allowForAnthropic(search: Search): Search {
  const { endpoint, datasetApis = [] } = search;
  const routed = apiAt(endpoint.url);
  const protocol = search.protocol ?? (!routed && isAnthropic(endpoint.url) ? "anthropic" : undefined);
  const isUsed = [apiOf(protocol), routed, ...datasetApis].includes("messages");
  return isUsed ? { ...search, protocol, endpoint: withAnthropicHeaders(endpoint) } : search;
}

function routeAdvice({ model, models = [] }: Server): string {
  if (models.length > 0 && !models.includes(model))
    return withoutControls(`It lists no ${model}, only: ${models.join(", ")}.`);
  return "Check --url, or give the full route. --model may be needed, and --protocol for embeddings or rerank.";
}

/**
 * Finds how to talk to the server, and tries one request. A wrong address or key is refused here. Any other failure is
 * only a notice, since the run is what shows how a server fails.
 */
export async function findAndCheck<W extends Workload>(
  given: Search,
  timeoutMs: number,
  workloadFor: (server: Server) => Promise<W>,
): Promise<Checked<W>> {
  const search = allowForAnthropic(given);
  const { endpoint, generation, datasetApis = [] } = search;
  const redact = redactor(search);
  let wrongRoute: string | undefined;
  /** The completions route that we chose has refused the request, as Azure's does for a chat model. */
  let refusal: { cause: string; settle(): Checked<W> } | undefined;
  for await (const server of serversAt(search)) {
    checkRouting(server, datasetApis);
    const workload = await workloadFor(server);
    checkWorkload(workload.uses, server, endpoint);
    const found = { server, endpoint, generation, timeoutMs };
    const { remote, notices, failure } = await checkServer(found, workload.warmUpAt(0), datasetApis);
    if (refusal)
      notices.unshift(`The completions route failed (${refusal.cause}), so chat is used. Its template adds tokens.`);
    if (!failure) return { remote, workload, notices };
    const said = `${describeUrl(server.url)} failed the first request (${failure.cause}): ${redact(failure.message)}`;
    const settle = () => {
      if (KEY_REFUSED.test(failure.cause)) throw new InputError(`${said}\n${keyAdvice(endpoint)}`);
      return { remote, workload, notices: [...notices, said] };
    };
    if (isWrongRoute(failure) && !KEY_REFUSED.test(failure.cause)) {
      if (refusal) break;
      wrongRoute ??= `${said}\n${routeAdvice(server)}`;
    } else if (isOurChoice(server, search) && failure.cause.startsWith("http-4")) refusal = { ...failure, settle };
    else return settle();
  }
  if (refusal) return refusal.settle();
  const wanted = search.protocol ? `--protocol ${search.protocol}` : "any protocol that llmbench knows";
  throw new InputError(
    wrongRoute ?? `${describeUrl(endpoint.url)} does not fit ${wanted}. Check its scheme, port and path.`,
  );
}
