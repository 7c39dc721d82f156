import { InputError } from "../../errors.ts";
import type { Description } from "./describe.ts";
import type { StoredTensor } from "./safetensors.ts";
import { firstBytes, MISMATCH_FIX, StoredTensors } from "./stored-tensors.ts";
import { isLayerMatrix, type PlannedTensor, planTensors, rowCount } from "./tensor-plan.ts";
import { FORMAT_BYTES, type PackedPiece, type Packing, type WeightPiece, type Weights } from "./types.ts";

/** A head trained apart from the embedding differs from it everywhere, so its first rows tell. */
const TIE_SAMPLE_BYTES = 1 << 16;

/** A tied checkpoint may store the shared matrix under either name, or both. Leaves it under the embedding's. */
async function mergeTiedHead(tensors: Map<string, StoredTensor>, embeddingName: string, headName: string) {
  const head = tensors.get(headName);
  if (!head) return;
  const embedding = tensors.get(embeddingName) ?? head;
  if (!(await firstBytes(head, TIE_SAMPLE_BYTES)).equals(await firstBytes(embedding, TIE_SAMPLE_BYTES))) {
    throw new InputError(
      `${head.file}: ${headName} differs from ${embeddingName}, but config.json ties them. ` +
        "Set tie_word_embeddings to false.",
    );
  }
  tensors.delete(headName);
  tensors.set(embeddingName, embedding);
}

function takePieces(tensors: StoredTensors, planned: PlannedTensor): WeightPiece[] {
  const { name: tensor, file, format, byteOffset: start } = tensors.takeFloats(planned.name, planned.shape);
  const { weight, layer, columns, transposed } = planned;
  let nextOffset = start;
  return planned.runs.map(({ firstRow, rows }) => {
    const byteOffset = nextOffset;
    nextOffset += rows * columns * FORMAT_BYTES[format];
    return { tensor, file, byteOffset, format, weight, layer, firstRow, rows, columns, transposed };
  });
}

function takePacked(tensors: StoredTensors, planned: PlannedTensor, packing: Packing): PackedPiece {
  const { weight, layer, columns, runs } = planned;
  const module = planned.name.replace(/\.weight$/, "");
  const outputs = rowCount(runs);
  const groupSize = packing.groupSize ?? columns;
  const isAwq = packing.layout === "awq";
  const hasGroups = packing.reordered || (!isAwq && tensors.left.has(`${module}.g_idx`));
  return {
    weight,
    layer,
    columns,
    runs,
    groupSize,
    codes: tensors.takeWords(`${module}.qweight`, isAwq ? [columns, outputs / 8] : [columns / 8, outputs]),
    zeros: tensors.takeWords(`${module}.qzeros`, [columns / groupSize, outputs / 8]),
    scales: tensors.takeFloats(`${module}.scales`, [columns / groupSize, outputs]),
    groups: hasGroups ? tensors.takeWords(`${module}.g_idx`, [columns]) : undefined,
  };
}

/** AutoGPTQ has saved a bias of zeros with every matrix, whether the model has one or not. */
async function dropEmptyBiases({ left }: StoredTensors, packed: PackedPiece[]): Promise<void> {
  for (const { codes } of packed) {
    const bias = left.get(codes.name.replace(/qweight$/, "bias"));
    if (bias && (await firstBytes(bias, 1 << 20)).every((byte) => byte === 0)) left.delete(bias.name);
  }
}

/** Matches the files' tensors with those that the description implies, one to one. It reads headers, not weights. */
export async function readCheckpoint(
  modelName: string,
  files: readonly string[],
  { spec, architecture }: Description,
): Promise<Weights> {
  const tensors = await StoredTensors.read(modelName, files);
  const hasPrefix = [...tensors.left.keys()].some((name) => name.startsWith(architecture.tensors.prefix));
  const names = hasPrefix ? architecture.tensors : { ...architecture.tensors, prefix: "" };
  if (spec.tiedHead)
    await mergeTiedHead(tensors.left, `${names.prefix}${names.embedding}.weight`, `${names.head}.weight`);

  const pieces: WeightPiece[] = [];
  const packed: PackedPiece[] = [];
  for (const planned of planTensors(spec, names)) {
    if (spec.packing && isLayerMatrix(planned.weight)) packed.push(takePacked(tensors, planned, spec.packing));
    else pieces.push(...takePieces(tensors, planned));
  }
  await dropEmptyBiases(tensors, packed);
  const unexpected = [...tensors.left.values()].find(({ name }) => !names.ignored.test(name));
  if (unexpected) {
    throw new InputError(
      `${unexpected.file} holds ${unexpected.name}, which this ${architecture.modelType} config has no place for. ` +
        MISMATCH_FIX,
    );
  }

  // Only f32 holds both 16-bit formats exactly.
  const [format, ...others] = new Set(pieces.filter(({ columns }) => columns > 1).map((piece) => piece.format));
  return { kind: "checkpoint", format: format !== undefined && others.length === 0 ? format : "f32", pieces, packed };
}
