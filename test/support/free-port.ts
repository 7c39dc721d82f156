export { freePort } from "../../src/bench/run/port.ts";
