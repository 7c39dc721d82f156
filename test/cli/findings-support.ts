import { mockServer } from "../mock/support.ts";
import { Shell } from "./support.ts";

/** Past this, a mock on a busy machine has truly stalled, and its tokens truly come in clumps. */
const LATE_MS = 100;

/** Runs `stress` on a mock. `codes` are its findings, less those that a busy machine explains. */
export async function stressOn(options, flags: string, onRequest = (_request, _client) => {}) {
  const mock = await mockServer({ ttftMs: 5, gapMs: 2, ...options, onRequest: (request) => onRequest(request, child) });
  const shell = new Shell();
  const { child, ended } = shell.start(["stress", "--url", mock.url, "--json", "out.json", ...flags.split(" ")]);
  const { status, stdout } = await ended;
  const result = shell.json("out.json");
  const ranLate = mock.stats().lateness.everyWriteMs?.max > LATE_MS;
  const excused = [
    "few-samples",
    "client-lag",
    ...(ranLate ? ["stall", "kv-thrash", "buffered-stream", "serialised"] : []),
  ];
  const messages = Object.fromEntries(result.findings.map(({ code, message }) => [code, message]));
  return {
    status,
    stdout,
    result,
    messages,
    codes: Object.keys(messages).filter((code) => !excused.includes(code)),
    mock,
  };
}
