import { once } from "node:events";
import { createServer, request as forward, type IncomingMessage } from "node:http";
import { createServer as createTlsServer } from "node:https";
import { type AddressInfo, connect, type Socket } from "node:net";
import { pipeline } from "node:stream";
import { onTestFinished } from "vitest";

/**
 * A proxy that forwards plain requests, and opens tunnels, to `url` alone. With `login`, it asks for that. Given a key
 * and certificate in `pem`, it speaks TLS itself. It lasts for the current test.
 */
export async function startMockProxy({ url }: { url: string }, login?: string, pem?: Buffer) {
  const { hostname: host, port } = new URL(url);
  const requests: IncomingMessage[] = [];
  const sockets: Socket[] = [];
  /** A status to answer every request with, and how many requests to hang up on. */
  const state = { refusal: 0, hangUps: 0 };
  function refusalOf(request: IncomingMessage): number {
    requests.push(request);
    return login && request.headers["proxy-authorization"] !== `Basic ${btoa(login)}` ? 407 : state.refusal;
  }
  const server = pem ? createTlsServer({ key: pem, cert: pem }) : createServer();
  server.on("connection", (socket) => sockets.push(socket));
  server.on("request", (request, response) => {
    const status = refusalOf(request);
    if (state.hangUps-- > 0) return void response.destroy();
    if (status) return void response.writeHead(status).end();
    const { pathname, search } = new URL(String(request.url));
    const { "proxy-authorization": _, ...headers } = request.headers;
    const onward = forward({ host, port, path: pathname + search, method: request.method, headers }, (reply) =>
      pipeline(reply, response.writeHead(Number(reply.statusCode), reply.headers), () => {}),
    );
    request.pipe(onward).on("error", () => response.destroy());
  });
  server.on("connect", (request, socket) => {
    const status = refusalOf(request);
    if (status) return void socket.end(`HTTP/1.1 ${status} No\r\n\r\n`);
    socket.write("HTTP/1.1 200 OK\r\n\r\n");
    pipeline(socket, connect(Number(port), host).setNoDelay(), socket, () => {});
  });
  await once(server.listen(0, "127.0.0.1"), "listening");
  const close = () => void (server.close() && sockets.map((socket) => socket.destroy()));
  onTestFinished(close);
  return Object.assign(state, {
    address: `127.0.0.1:${(server.address() as AddressInfo).port}`,
    requests,
    close,
  });
}
