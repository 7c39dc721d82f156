// The processes of a server that llmbench started.
import { readdirSync, readFileSync, readlinkSync } from "node:fs";

const TCP_LISTEN = "0A";
/** Their servers' ports are held by a daemon, or by another user, and not by the command's own processes. */
const DELEGATES = /^(docker|podman|nerdctl|sudo)/;
/** Signals every process in the group that `leader` began. The group may be gone already. */
export function signalGroup(leader: number, signal: NodeJS.Signals): void {
  try {
    process.kill(-leader, signal);
  } catch {}
}

/** A process may end, or close a file, while /proc is read. Other systems than Linux have no /proc at all. */
function orElse<T>(read: () => T, fallback: T): T {
  try {
    return read();
  } catch {
    return fallback;
  }
}

function listListeningSockets(port: number): string[] {
  return ["tcp", "tcp6"]
    .flatMap((table) => orElse(() => readFileSync(`/proc/net/${table}`, "utf8"), "").split("\n"))
    .map((line) => line.trim().split(/\s+/))
    .filter(([, address = "", , state]) => state === TCP_LISTEN && Number(`0x${address.split(":")[1]}`) === port)
    .map((columns) => `socket:[${columns[9]}]`);
}

/** The processes in the session that `leader` began, and all of their descendants. */
function listProcesses(leader: number): { pid: number; name: string }[] {
  const all = readdirSync("/proc").flatMap((entry) => {
    const stat = orElse(() => readFileSync(`/proc/${entry}/stat`, "utf8"), "");
    const [, name = "", parent, session] = /^\d+ \((.*)\) \S (\d+) \d+ (\d+)/s.exec(stat) ?? [];
    return Number(entry) > 0 ? { pid: Number(entry), name, parent: Number(parent), session: Number(session) } : [];
  });
  const own = new Set(all.filter(({ session }) => session === leader));
  for (const { pid } of own) for (const child of all) if (child.parent === pid) own.add(child);
  return [...own];
}

/** Whether the program that listens on `port` is known not to be the command whose first process is `leader`. */
export function isHeldByAnother(port: number, leader: number): boolean {
  const sockets = listListeningSockets(port);
  if (sockets.length === 0) return false;
  return !listProcesses(leader).some(
    ({ pid, name }) =>
      DELEGATES.test(name) ||
      orElse(() => readdirSync(`/proc/${pid}/fd`), []).some((fd) =>
        sockets.includes(orElse(() => readlinkSync(`/proc/${pid}/fd/${fd}`), "")),
      ),
  );
}
