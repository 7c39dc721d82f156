import { basename, resolve } from "node:path";

/**
 * What Triton's and MII's clients may call the model, the best first. They put the name in a URL, where the dots and
 * slashes around a folder's path do not survive, so a folder goes by its last part, as it does in MII.
 */
export function listUrlNames(modelName: string): string[] {
  const isPath = /^[./]|\/$/.test(modelName);
  return isPath ? [basename(resolve(modelName)), modelName, modelName.replace(/^\.?\/|\/$/g, "")] : [modelName];
}
