import { createHash } from "node:crypto";
import { once } from "node:events";
import { readdirSync, readFileSync } from "node:fs";
import { createServer, type IncomingMessage, type ServerResponse } from "node:http";
import type { AddressInfo } from "node:net";
import { join } from "node:path";
import { onTestFinished } from "vitest";

export const MODEL_ID = "tests/tiny";
export const COMMIT = "c0ffee".padEnd(40, "0");

export interface MockHub {
  url: string;
  files: Map<string, Buffer>;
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

function answer({ files }: MockHub, request: IncomingMessage, response: ServerResponse): void {
  const [path = ""] = String(request.url).split("?");
  const contents = files.get(path.replace(`/${MODEL_ID}/resolve/${COMMIT}/`, ""));
  if (path === `/api/models/${MODEL_ID}/revision/main`) {
    response.end(JSON.stringify({ id: MODEL_ID, sha: COMMIT }));
  } else if (path === `/api/models/${MODEL_ID}/tree/${COMMIT}`) {
    const entries = [...files].map(([name, bytes]) => {
      const oid = blobName(name, bytes);
      const hashes = name.endsWith(".safetensors") ? { oid: COMMIT, lfs: { oid } } : { oid };
      return { type: "file", path: name, size: bytes.length, ...hashes };
    });
    response.end(JSON.stringify(entries));
  } else if (contents) {
    const start = Number(/^bytes=(\d+)-$/.exec(request.headers.range ?? "")?.[1] ?? 0);
    response.writeHead(start > 0 ? 206 : 200).end(contents.subarray(start));
  } else {
    // The hub does not tell a stranger whether a model is missing or private.
    response.writeHead(401).end();
  }
}

/** Serves a folder as MODEL_ID on loopback, until the running test ends. */
export async function startMockHub(folder: string): Promise<MockHub> {
  const files = new Map(readdirSync(folder).map((file) => [file, readFileSync(join(folder, file))]));
  const hub: MockHub = { url: "", files, requests: [], intercept: undefined };
  const server = createServer((request, response) => {
    hub.requests.push(request);
    if (!hub.intercept?.(request, response)) answer(hub, request, response);
  });
  await once(server.listen(0, "127.0.0.1"), "listening");
  hub.url = `http://127.0.0.1:${(server.address() as AddressInfo).port}`;
  onTestFinished(() => {
    server.close().closeAllConnections();
  });
  return hub;
}
