import { InputError } from "../../errors.ts";
import type { ProgressListener } from "../../progress.ts";
import { isLayerMatrix } from "../models/tensor-plan.ts";
import { type DecoderSpec, FORMAT_BYTES, type WeightRows, type Weights } from "../models/types.ts";
import { type Abi, BadArgument, FORMATS, PACKINGS, WEIGHTS } from "./abi.ts";
import { dummySlabs } from "./dummy-slabs.ts";
import { weightRows } from "./footprint.ts";
import { checkpointSlabs, type Slab } from "./weight-slabs.ts";

function write(abi: Abi, engine: bigint, { packing }: DecoderSpec, slab: Slab): void {
  const { layer, firstRow, rows, columns } = slab;
  const [weight, format] = [WEIGHTS.indexOf(slab.weight), FORMATS.indexOf(slab.format)];
  const fields = Int32Array.of(weight, layer, format, firstRow, rows, columns, Number(slab.transposed));
  try {
    if ("data" in slab) abi.writeWeight(engine, fields, slab.data);
    else if (packing)
      abi.writePackedWeight(engine, fields, { ...slab.packed, packing: PACKINGS.indexOf(packing.layout) });
  } catch (error) {
    if (!(error instanceof BadArgument)) throw error;
    throw new InputError(
      `${slab.tensor} cannot be loaded: ${error.message}. Download the model again, or use another release.`,
    );
  }
}

export function loadWeights(
  abi: Abi,
  engine: bigint,
  { spec, weights, onProgress }: { spec: DecoderSpec; weights: Weights; onProgress?: ProgressListener | undefined },
): void {
  const bytesOf = (part: WeightRows) =>
    part.rows * part.columns * (spec.packing && isLayerMatrix(part.weight) ? 0.5 : FORMAT_BYTES[weights.format]);
  const total = weightRows(spec).reduce((sum, part) => sum + bytesOf(part), 0);
  let done = 0;
  const slabs =
    weights.kind === "dummy" ? dummySlabs(spec, weights.format) : checkpointSlabs(weights.pieces, weights.packed);
  for (const slab of slabs) {
    write(abi, engine, spec, slab);
    done += bytesOf(slab);
    onProgress?.({ label: "Loading the weights", done, total, unit: "bytes", finished: done === total });
  }
}
