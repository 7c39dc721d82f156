import { InputError } from "../../../errors.ts";
import { DEFAULT_SUFFIX, type RestReply } from "../../../protocols/mii/wire.ts";
import { keyedProbe } from "../api-key.ts";
import { HttpTransport } from "../http/transport.ts";
import type { Discovery, Endpoint, Protocol, ResponseListener, Server } from "../protocol.ts";
import { GRPC_SCHEMES, isGrpc } from "../protocol.ts";
import { miiKwargs } from "./kwargs.ts";

const ROUTE = /^(.*?)(?:\/mii(?:\/(.+?))?)?\/*$/;

/** Many servers answer /healthz. MII is the one that is also written on Flask. */
const FLASK_NOT_FOUND = "The requested URL was not found on the server";

type Found = Pick<Server, "url" | "model" | "metricsUrl"> & { isOurs: boolean };

/** Probes only fixed paths, because a GET of MII's /terminate would stop the server. */
async function findRest(endpoint: Endpoint, { probe, certain }: Discovery): Promise<Found | undefined> {
  const { origin, pathname } = new URL(endpoint.url);
  const [, prefix, deployment] = ROUTE.exec(pathname) ?? [];
  const base = origin + prefix;
  const known = certain || deployment !== undefined;
  const listing = await (certain ? keyedProbe(probe, endpoint) : probe)(`${base}/v1/models`);
  if (!known && !(listing.text.includes(FLASK_NOT_FOUND) && (await probe(`${base}/healthz`)).text === "ok"))
    return undefined;

  // MII has neither a list nor metrics, but `llmbench serve` has both.
  const listed = Object(listing.json).data?.[0];
  const isOurs = listed?.owned_by === "llmbench";
  const about = { isOurs, metricsUrl: isOurs ? `${base}/metrics` : undefined };
  if (deployment) return { ...about, url: endpoint.url, model: deployment };
  const model: string | undefined = endpoint.model ?? listed?.id;
  if (model === undefined) {
    throw new InputError("MII does not list its deployments. Name one with --model, or end --url with /mii/NAME.");
  }
  // The route exists for POST only, so a GET of it is 405 and not 404.
  const route = `${base}/mii/${encodeURIComponent(model)}`;
  const suffixed = (await probe(route + DEFAULT_SUFFIX)).status === 405 && (await probe(route)).status === 404;
  return { ...about, url: suffixed ? route + DEFAULT_SUFFIX : route, model };
}

async function findGrpc(endpoint: Endpoint): Promise<Found | undefined> {
  const { speaksMii } = await import("./grpc.ts");
  if (!(await speaksMii(endpoint))) return undefined;
  // MII never names its model, but `llmbench serve` does, through Triton's calls.
  const catalog = await (await import("../triton/grpc.ts")).grpcCatalog(endpoint);
  const model = endpoint.model ?? (await catalog?.list())?.[0]?.name ?? "";
  return { url: endpoint.url, model, isOurs: catalog?.server === "llmbench" };
}

function readRest(json: unknown, listener: ResponseListener): void {
  const reply = (json as Partial<RestReply>[] | null)?.[0];
  if (typeof reply?.generated_text !== "string") throw new Error("Not a list of replies with generated_text");
  listener.text(reply.generated_text);
  listener.usage({ input: reply.prompt_length, output: reply.generated_length });
  listener.finish(reply.finish_reason);
}

export const MII: Protocol<undefined> = {
  name: "mii",
  schemes: ["http:", "https:", ...GRPC_SCHEMES],

  async discover(endpoint, context) {
    const overGrpc = isGrpc(endpoint.url);
    const found = await (overGrpc ? findGrpc(endpoint) : findRest(endpoint, context));
    if (!found) return undefined;
    miiKwargs(context.generation);
    const { isOurs, ...where } = found;
    return {
      protocol: MII.name,
      software: isOurs ? "llmbench" : "mii",
      ...where,
      unstreamed: !overGrpc,
      details: undefined,
    };
  },

  async open(server, endpoint, generation) {
    if (isGrpc(server.url)) return (await import("./grpc.ts")).openGrpc(endpoint, generation);
    const kwargsFor = miiKwargs(generation);
    return new HttpTransport(server, endpoint, (request) => ({
      body: Buffer.from(JSON.stringify({ prompts: [request.prompt], ...kwargsFor(request) })),
      codec: { read: readRest },
    }));
  },
};
