import { basename, resolve } from "node:path";

/**
 * The model names that Triton and MII clients may use, preferred name first. They put the name in a URL, which loses
 * the dots and slashes around a path. A folder is therefore named by its last component, as in MII.
 */
export function listUrlNames(modelName: string): string[] {
  const isPath = /^[./]|\/$/.test(modelName);
  return isPath ? [basename(resolve(modelName)), modelName, modelName.replace(/^\.?\/|\/$/g, "")] : [modelName];
}
