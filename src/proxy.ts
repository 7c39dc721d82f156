// The proxy variables, read as curl reads them. The hub client and the harness both choose their proxies here.
import { BlockList, isIP } from "node:net";
import { unescape as percentDecode } from "node:querystring";
import { InputError } from "./errors.ts";

export interface ProxyServer {
  /** With any login. Never show it. */
  url: URL;
  /** Without the login. */
  name: string;
  /** The variable that named it. */
  variable: string;
  /** "user:password". */
  login: string | undefined;
}

const LOOPBACK = /^((.+\.)?localhost\.?|127(\.\d+){3}|0\.0\.0\.0|\[::1?\])$/i;
/** The variables to try for each scheme, before `all_proxy`. gRPC's own libraries use either one for any channel. */
const VARIABLES: Record<string, string[]> = {
  "http:": ["http_proxy"],
  "https:": ["https_proxy"],
  "grpc:": ["https_proxy", "http_proxy"],
  "grpcs:": ["https_proxy", "http_proxy"],
};

export const isLoopback = ({ hostname }: URL) => LOOPBACK.test(hostname);
/** As a socket takes it: an IPv6 address has no brackets. */
export const hostOf = ({ hostname }: URL) => hostname.replace(/^\[|\]$/g, "");
export const portOf = ({ port, protocol }: URL) => Number(port) || (protocol === "http:" ? 80 : 443);

/** The lower-case name wins, even if its value is empty. */
const spell = (variable: string) => (variable in process.env ? variable : variable.toUpperCase());

function isInSubnet(address: string, subnet: string): boolean {
  const [start = "", bits] = subnet.split("/");
  const version = isIP(address);
  const maxBits = version === 6 ? 128 : 32;
  if (isIP(start) !== version || !/^\d*$/.test(bits ?? "") || Number(bits) > maxBits) return false;
  const list = new BlockList();
  const family = version === 6 ? "ipv6" : "ipv4";
  list.addSubnet(start, bits ? Number(bits) : maxBits, family);
  return list.check(address, family);
}

/** An entry of `no_proxy` is `*`, a domain with its subdomains, an address or a subnet. It may have a port. */
function isExempt(url: URL): boolean {
  const host = hostOf(url).toLowerCase().replace(/\.$/, "");
  const entries = (process.env[spell("no_proxy")] ?? "").toLowerCase().split(/[,\s]+/);
  return entries.some((entry) => {
    const [, written = entry, port] = /^(\[.*\]|[^:]*):(\d+)$/.exec(entry) ?? [];
    if (port !== undefined && Number(port) !== portOf(url)) return false;
    const name = written.replace(/^\*?\.|\.$|[[\]]/g, "");
    if (name === "*") return true;
    return isIP(host) ? isInSubnet(host, name) : host === name || host.endsWith(`.${name}`);
  });
}

/** The proxy for `target`, if the environment names one. */
export function findProxy(target: URL): ProxyServer | undefined {
  const variable = [...(VARIABLES[target.protocol] ?? []), "all_proxy"]
    .map(spell)
    .find((name) => process.env[name]?.trim());
  if (variable === undefined || isExempt(target)) return undefined;
  const value = String(process.env[variable]).trim();
  // undici's socks5 lets the proxy resolve names, which is what socks5h asks for.
  const url = URL.parse((value.includes("://") ? value : `http://${value}`).replace(/^socks5h:/i, "socks5:"));
  // To a proxy on another machine, localhost is that machine. It would be sent the load and the API key.
  if (isLoopback(target) && (!url || !isLoopback(url) || url.protocol.startsWith("socks"))) return undefined;
  // An unescaped / or # in a password makes the login look like the host, which messages show.
  if (!url || !/^(https?|socks5):$/.test(url.protocol) || `${url.pathname}${url.search}${url.hash}`.includes("@")) {
    throw new InputError(
      `${variable} must be an http, https or socks5 URL, such as http://proxy:3128. Percent-encode any password in it.`,
    );
  }
  const login = url.username || url.password ? percentDecode(`${url.username}:${url.password}`) : undefined;
  return { url, name: `${url.protocol}//${url.host}`, variable, login };
}

/** For a server that this process started. Threads that start later inherit the exemption with the environment. */
export function exemptFromProxy(url: string): void {
  const variable = spell("no_proxy");
  const exempt = process.env[variable];
  const server = new URL(url);
  if (findProxy(server)) process.env[variable] = exempt ? `${exempt},${server.host}` : server.host;
}
