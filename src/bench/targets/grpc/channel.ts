import { isIP } from "node:net";
import { checkServerIdentity } from "node:tls";
import { Client, credentials, Metadata, type ServiceError, status } from "@grpc/grpc-js";
import { InputError } from "../../../errors.ts";
import { hostOf, portOf } from "../../../proxy.ts";
import { KEY_REFUSED } from "../../record.ts";
import { keyAdvice } from "../api-key.ts";
import { chooseProxy, describeRoute } from "../http/proxy.ts";
import type { Endpoint } from "../protocol.ts";
import { publicUrl, redactor } from "../secrets.ts";

export interface Method<Request, Response> {
  path: string;
  requestSerialize(request: Request): Buffer;
  responseDeserialize(bytes: Buffer): Response;
}

export const CONNECT_TIMEOUT_MS = 10_000;

/** A client with a connection of its own. */
export function openClient({ url, insecure }: Endpoint): Client {
  const target = new URL(url);
  const { protocol, host } = target;
  const name = hostOf(target);
  const proxy = chooseProxy(target);
  const security =
    protocol === "grpcs:"
      ? credentials.createSsl(null, null, null, {
          rejectUnauthorized: !insecure,
          checkServerIdentity: (_, certificate) => checkServerIdentity(name, certificate),
        })
      : credentials.createInsecure();
  return new Client(`dns:${proxy ? `${proxy.url.hostname}:${portOf(proxy.url)}` : host}`, security, {
    ...(proxy && { "grpc.http_connect_target": `dns:${host}`, "grpc.default_authority": host }),
    ...(proxy?.login && { "grpc.http_connect_creds": proxy.login }),
    // The library always sends a server name, and TLS allows no address there.
    ...(isIP(name) && { "grpc.ssl_target_name_override": "address.invalid" }),
    "grpc.use_local_subchannel_pool": 1,
    // A retry would hide a failure.
    "grpc.enable_retries": 0,
    // The library reads the proxy variables by rules of its own, so the proxy is chosen above.
    "grpc.enable_http_proxy": 0,
    "grpc.service_config_disable_resolution": 1,
    "grpc.enable_channelz": 0,
  });
}

export function callMetadata({ headers }: Endpoint): Metadata {
  const metadata = new Metadata();
  for (const [name, value] of Object.entries(headers)) {
    try {
      metadata.set(name, name.endsWith("-bin") ? Buffer.from(value) : value);
    } catch {
      // grpc-js's own message would show the value, which may be a secret.
      throw new InputError(`The header ${name} cannot go over gRPC, which takes only printable ASCII.`);
    }
  }
  return metadata;
}

/** One call, for discovery. Undefined where the server lacks the method, or what it names. */
export function ask<Request, Response>(
  endpoint: Endpoint,
  { path, requestSerialize, responseDeserialize }: Method<Request, Response>,
  request: Request,
): Promise<Response | undefined> {
  const metadata = callMetadata(endpoint);
  const client = openClient(endpoint);
  const deadline = Date.now() + CONNECT_TIMEOUT_MS;
  return new Promise((resolve, reject) => {
    client.makeUnaryRequest(
      path,
      requestSerialize,
      responseDeserialize,
      request,
      metadata,
      { deadline },
      (error, response) => {
        client.close();
        if (!error || lacks(error)) resolve(response);
        else reject(explain(error, endpoint));
      },
    );
  });
}

/** MII's load balancer crashes on a call that it does not know, and Python's gRPC then says this. */
const HANDLER_CRASHED = "Error in service handler";

function lacks({ code, details }: ServiceError): boolean {
  return code === status.UNIMPLEMENTED || code === status.NOT_FOUND || details.startsWith(HANDLER_CRASHED);
}

function explain({ code, details }: ServiceError, endpoint: Endpoint): InputError {
  const url = publicUrl(endpoint.url) + describeRoute(new URL(endpoint.url));
  if (KEY_REFUSED.test(`grpc-${status[code]}`)) {
    return new InputError(`${url} answered ${status[code]}. ${keyAdvice(endpoint)}`);
  }
  const advice = /certificate/i.test(details)
    ? "Name its authority in GRPC_DEFAULT_SSL_ROOTS_FILE_PATH, or add --insecure."
    : "Check that the server is running, and that --url has its gRPC port. Use grpcs:// for TLS, and http:// for HTTP.";
  const words = redactor({ endpoint })(details.replace(/Resolution note:\s*$/, ""));
  return new InputError(`${url} gave no answer over gRPC (${status[code]}: ${words}). ${advice}`);
}
