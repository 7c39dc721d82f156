import { startMock } from "./mock.ts";

// It lasts exactly as long as its parent, which also decides what Ctrl-C means.
process.on("SIGINT", () => {}).on("disconnect", () => process.exit());
process.send?.((await startMock(JSON.parse(process.argv[2] as string))).url);
