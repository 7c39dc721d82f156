import { z } from "zod";
import { type Fields, isObject, withoutNulls } from "../../json.ts";
import { ApiError } from "../api-error.ts";
import { anyArray, parseBody } from "../parse-body.ts";
import type { Service } from "../service.ts";

const ANY_OBJECT = z.custom<Fields>(isObject, { error: "a JSON object" });

/** A body's fields, without those that are null. lmdeploy's client nests its caller's extra ones under `kwargs`. */
export function readFields(body: unknown): Fields {
  const fields = parseBody(ANY_OBJECT, body);
  return withoutNulls({ ...(isObject(fields.kwargs) && fields.kwargs), ...fields });
}

/** A request may leave the model out. */
export function checkModel(model: string | undefined, { modelName }: Service): void {
  if (!model || model === modelName) return;
  const [asked, served] = [model.slice(0, 200), modelName].map((name) => JSON.stringify(name));
  throw new ApiError("not-found", `The model ${asked} is not served here. This server has ${served}.`, "model");
}

export const stringOrArray = (error: string) => z.union([z.string(), anyArray(error)], { error });

export const flag = z.boolean().optional();
