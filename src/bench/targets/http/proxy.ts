// As with curl, plain HTTP is handed to the proxy to forward, and everything else goes through a CONNECT tunnel.
import { once } from "node:events";
import { request as httpRequest, type IncomingMessage, STATUS_CODES } from "node:http";
import { request as httpsRequest } from "node:https";
import { isIP, connect as netConnect, type Socket } from "node:net";
import { connect as tlsConnect } from "node:tls";
import { InputError } from "../../../errors.ts";
import { findProxy, hostOf, type ProxyServer, portOf } from "../../../proxy.ts";
import { describeNetworkError } from "./error-message.ts";
import { buildHeaders } from "./headers.ts";

export const LOGIN_REFUSED = 407;

/** The proxy is down, or refused. */
export class ProxyError extends InputError {
  constructor({ name, variable }: ProxyServer, target: URL, problem: string, fix = `Check ${variable}`) {
    super(`The proxy ${name} ${problem}. ${fix}, or add ${hostOf(target)} to NO_PROXY to go direct.`);
  }
}

/** The proxy through which load goes to `target`, if any. */
export function chooseProxy(target: URL): ProxyServer | undefined {
  const proxy = findProxy(target);
  const schemes = target.protocol.startsWith("grpc") ? ["http:"] : ["http:", "https:"];
  if (!proxy || schemes.includes(proxy.url.protocol)) return proxy;
  throw new ProxyError(proxy, target, "can't carry this load", `Set ${proxy.variable} to an http:// proxy`);
}

/** Follows an address in a message, since the proxy may have answered in the server's place. */
export function describeRoute(target: URL): string {
  const proxy = findProxy(target);
  return proxy ? ` (through the proxy ${proxy.name}, from ${proxy.variable})` : "";
}

export function loginHeaders({ login }: ProxyServer): Record<string, string> {
  return login === undefined ? {} : { "proxy-authorization": `Basic ${Buffer.from(login).toString("base64")}` };
}

export function explainRefusal(proxy: ProxyServer, target: URL, status: number): ProxyError {
  const answer = `HTTP ${status} ${STATUS_CODES[status] ?? ""}`.trim();
  if (status !== LOGIN_REFUSED) {
    const problem = `answered ${answer} for ${target.host}`;
    return new ProxyError(proxy, target, problem, "Check that it allows and can reach that host and port");
  }
  const problem = `${proxy.login === undefined ? "asks for a login" : "refused the login"} (${answer})`;
  return new ProxyError(
    proxy,
    target,
    problem,
    `Put a Basic one in ${proxy.variable}, as in http://USER:PASSWORD@HOST`,
  );
}

/** What a request's line and headers become. A tunnel leaves them alone, so the server never sees the login. */
export function addressRequest(
  proxy: ProxyServer | undefined,
  target: URL,
  path: string,
  headers: Record<string, string>,
) {
  if (!proxy || target.protocol !== "http:") return { path, headers };
  return { path: target.origin + path, headers: { ...loginHeaders(proxy), ...headers } };
}

/** TLS allows no address as a server name. */
export function socketOptions(url: URL) {
  const host = hostOf(url);
  return { host, port: portOf(url), servername: isIP(host) ? "" : host };
}

async function connected(socket: Socket, event: string, signal: AbortSignal): Promise<Socket> {
  try {
    await once(socket, event, { signal });
    return socket;
  } catch (error) {
    socket.destroy();
    throw error;
  }
}

async function openTunnel(proxy: ProxyServer, target: URL, signal: AbortSignal): Promise<Socket> {
  const host = `${target.hostname}:${portOf(target)}`;
  const headers = buildHeaders({ host, connection: "keep-alive", ...loginHeaders(proxy) }, false);
  const options = { ...socketOptions(proxy.url), method: "CONNECT", path: host, headers, agent: false, signal };
  const request = (proxy.url.protocol === "https:" ? httpsRequest : httpRequest)(options).end();
  const [{ statusCode = 0 }, socket] = (await once(request, "connect")) as [IncomingMessage, Socket];
  if (statusCode >= 200 && statusCode < 300) return socket;
  socket.destroy();
  throw explainRefusal(proxy, target, statusCode);
}

/** A connection to the proxy for plain HTTP, and otherwise a tunnel to `target`. */
export async function reachProxy(proxy: ProxyServer, target: URL, signal: AbortSignal): Promise<Socket> {
  try {
    if (target.protocol !== "http:") return await openTunnel(proxy, target, signal);
    const options = socketOptions(proxy.url);
    return await (proxy.url.protocol === "https:"
      ? connected(tlsConnect(options), "secureConnect", signal)
      : connected(netConnect(options), "connect", signal));
  } catch (error) {
    if (error instanceof ProxyError) throw error;
    const words = describeNetworkError(error);
    const fix = /certificate/i.test(words) ? "Name its authority in NODE_EXTRA_CA_CERTS" : undefined;
    throw new ProxyError(proxy, target, `gave no answer: ${words}`, fix);
  }
}

/** A socket that is ready for `target`'s requests. `insecure` is about the server's certificate, not the proxy's. */
export async function connectThroughProxy(
  proxy: ProxyServer,
  target: URL,
  insecure: boolean,
  signal: AbortSignal,
): Promise<Socket> {
  const socket = (await reachProxy(proxy, target, signal)).setNoDelay();
  if (target.protocol === "http:") return socket;
  return connected(
    tlsConnect({ ...socketOptions(target), socket, rejectUnauthorized: !insecure }),
    "secureConnect",
    signal,
  );
}
