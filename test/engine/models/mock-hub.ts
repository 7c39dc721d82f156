import { createHash } from "node:crypto";
import { once } from "node:events";
import { readdirSync, readFileSync } from "node:fs";
import { createServer, type IncomingMessage, type Server, type ServerResponse } from "node:http";
import { createServer as createTlsServer } from "node:https";
import type { AddressInfo } from "node:net";
import { join } from "node:path";
import { onTestFinished } from "vitest";

export const MODEL_ID = "tests/tiny";
export const COMMIT = "c0ffee".padEnd(40, "0");

export interface MockHub {
  url: string;
  type: "model" | "dataset";
  files: Map<string, Buffer>;
  /** Branches and tags beside `main`, each with the commit that it names and the files that differ there. */
  refs: Record<string, { commit: string; files: Record<string, Buffer> }>;
  /** Makes the model gated, and open to this token alone. */
  gateToken: string | undefined;
  requests: IncomingMessage[];
  /** Runs before each answer, and takes the request over by returning true. */
  intercept: ((request: IncomingMessage, response: ServerResponse) => boolean) | undefined;
}

/** Weights are in LFS, and everything else in Git. */
export function blobName(path: string, bytes: Buffer): string {
  const hash = path.endsWith(".safetensors")
    ? createHash("sha256")
    : createHash("sha1").update(`blob ${bytes.length}\0`);
  return hash.update(bytes).digest("hex");
}

function answer(hub: MockHub, request: IncomingMessage, response: ServerResponse): void {
  const { pathname, searchParams } = new URL(String(request.url), hub.url);
  const prefix = hub.type === "model" ? "(?:/api/models)?" : "(?:/api)?/datasets";
  const route = new RegExp(`^${prefix}/${MODEL_ID}/(revision|tree|resolve)/([^/]+)/?(.*)`).exec(pathname);
  // The hub does not tell a stranger whether a model is missing or private.
  if (!route) return void response.writeHead(401).end();
  const [, kind, revision, file] = route.map(decodeURIComponent);
  const refs = { main: { commit: COMMIT, files: {} }, ...hub.refs };
  const found = Object.entries(refs).find(([name, { commit }]) => revision === name || revision === commit)?.[1];
  if (!found) return void response.writeHead(404, { "x-error-code": "RevisionNotFound" }).end();
  const files = new Map([...hub.files, ...Object.entries<Buffer>(found.files)]);
  const isLocked = hub.gateToken !== undefined && request.headers.authorization !== `Bearer ${hub.gateToken}`;
  const contents = files.get(file);
  if (kind === "revision") {
    response.end(JSON.stringify({ id: MODEL_ID, sha: found.commit }));
  } else if (kind === "tree") {
    const listed = [...files].filter(
      ([name]) => /true/i.test(`${searchParams.get("recursive")}`) || !name.includes("/"),
    );
    const entries = listed.map(([name, bytes]) => {
      const oid = blobName(name, bytes);
      const lfs = { oid: isLocked ? "*".repeat(64) : oid, size: bytes.length, pointerSize: 130 };
      return {
        type: "file",
        path: name,
        size: bytes.length,
        ...(name.endsWith(".safetensors") ? { oid: COMMIT, lfs } : { oid }),
      };
    });
    response.end(JSON.stringify(entries));
  } else if (isLocked) {
    response.writeHead(401, { "x-error-code": "GatedRepo" }).end();
  } else if (contents) {
    const start = Number(/^bytes=(\d+)-$/.exec(request.headers.range ?? "")?.[1] ?? 0);
    const headers = {
      etag: `"${blobName(file, contents)}"`,
      "x-repo-commit": found.commit,
      "content-length": contents.length - start,
    };
    response.writeHead(start > 0 ? 206 : 200, headers).end(contents.subarray(start));
  } else {
    response.writeHead(404, { "x-error-code": "EntryNotFound", "x-repo-commit": found.commit }).end();
  }
}

/** Listens on loopback until the running test ends, and gives the host and port. */
async function listen(server: Server): Promise<string> {
  await once(server.listen(0, "127.0.0.1"), "listening");
  onTestFinished(() => {
    server.close().closeAllConnections();
  });
  return `127.0.0.1:${(server.address() as AddressInfo).port}`;
}

/** Serves a folder as MODEL_ID. Given a key and certificate in `pem`, it speaks HTTPS. */
export async function startMockHub(folder: string, pem?: Buffer): Promise<MockHub> {
  const files = new Map(readdirSync(folder).map((file) => [file, readFileSync(join(folder, file))]));
  const hub: MockHub = {
    url: "",
    type: "model",
    files,
    refs: {},
    gateToken: undefined,
    requests: [],
    intercept: undefined,
  };
  const server = pem ? createTlsServer({ key: pem, cert: pem }) : createServer();
  server.on("request", (request, response) => {
    hub.requests.push(request);
    if (!hub.intercept?.(request, response)) answer(hub, request, response);
  });
  hub.url = `${pem ? "https" : "http"}://${await listen(server)}`;
  return hub;
}
