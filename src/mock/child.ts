import { startMock } from "./mock.ts";

// The child process exits with its parent, which alone handles Ctrl-C.
process.on("SIGINT", () => {}).on("disconnect", () => process.exit());
process.send?.((await startMock(JSON.parse(process.argv[2] as string))).url);
