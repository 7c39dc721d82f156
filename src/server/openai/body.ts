import { z } from "zod";
import { isJsonObject } from "../../engine/models/read-file.ts";
import { parseBody } from "../parse.ts";
import { Refusal } from "../refusal.ts";
import type { Service } from "../service.ts";

const ANY_OBJECT = z.custom<Record<string, unknown>>(isJsonObject, { error: "a JSON object" });

/** A body's fields, without those that are null. lmdeploy's client nests its caller's extra ones under `kwargs`. */
export function givenFields(body: unknown): Record<string, unknown> {
  const fields = parseBody(ANY_OBJECT, body);
  const entries = [...Object.entries(isJsonObject(fields.kwargs) ? fields.kwargs : {}), ...Object.entries(fields)];
  return Object.fromEntries(entries.filter(([, value]) => value !== null));
}

/** A request may leave the model out. */
export function checkModel(model: string | undefined, { modelName }: Service): void {
  if (!model || model === modelName) return;
  const [asked, served] = [model.slice(0, 200), modelName].map((name) => JSON.stringify(name));
  throw new Refusal("not-found", `The model ${asked} is not served here. This server has ${served}.`, "model");
}

/** Checked without a look at its items, of which a body can hold millions. */
export const anyArray = (error: string) => z.custom<unknown[]>(Array.isArray, { error });
