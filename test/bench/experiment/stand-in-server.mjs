// A server for the launcher's tests: node stand-in-server.mjs PORT [stubborn] [loading] [silent]
// It starts a child, and prints both process ids.
import { spawn } from "node:child_process";
import { createServer } from "node:http";

const [port, ...modes] = process.argv.slice(2);
const child = spawn("sh", ["-c", `${modes.includes("stubborn") ? "trap '' TERM; " : ""}exec sleep 300`], {
  stdio: "inherit",
});
if (modes.includes("stubborn")) process.on("SIGTERM", () => {});
console.log(`pids ${process.pid} ${child.pid}`);
console.error(`args ${modes.join("|")}`);
if (!modes.includes("silent")) {
  createServer((request, response) => {
    if (request.url === "/die") process.exit(7);
    response.writeHead(modes.includes("loading") ? 503 : 200).end();
  }).listen(Number(port), "127.0.0.1");
}
