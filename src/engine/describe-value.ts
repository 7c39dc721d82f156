export { describeValue } from "../errors.ts";
