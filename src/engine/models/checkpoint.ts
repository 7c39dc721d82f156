import { InputError } from "../../errors.ts";
import type { Description } from "./describe.ts";
import { readBytes } from "./read-file.ts";
import { readSafetensorsHeader, type StoredTensor } from "./safetensors.ts";
import { type PlannedTensor, planTensors } from "./tensor-plan.ts";
import { type FloatFormat, FORMAT_BYTES, type WeightPiece, type Weights } from "./types.ts";

const FLOAT_DTYPES = new Map<string, FloatFormat>([
  ["F32", "f32"],
  ["F16", "f16"],
  ["BF16", "bf16"],
]);

/** A head trained apart from the embedding differs from it everywhere, so its first rows tell. */
const TIE_SAMPLE_BYTES = 1 << 16;

const MISMATCH_FIX = "Check that config.json and the weights come from the same model.";

async function readTensors(files: readonly string[]): Promise<Map<string, StoredTensor>> {
  const tensors = new Map<string, StoredTensor>();
  for (const file of files) {
    for (const tensor of await readSafetensorsHeader(file)) {
      const twin = tensors.get(tensor.name);
      if (twin) throw new InputError(`Both ${twin.file} and ${file} hold ${tensor.name}. Download the model again.`);
      tensors.set(tensor.name, tensor);
    }
  }
  return tensors;
}

/** A tied checkpoint may store the shared matrix under either name, or both. Leaves it under the embedding's. */
async function mergeTiedHead(tensors: Map<string, StoredTensor>, embeddingName: string, headName: string) {
  const head = tensors.get(headName);
  if (!head) return;
  const embedding = tensors.get(embeddingName) ?? head;
  const sample = async ({ file, byteOffset, byteLength }: StoredTensor) =>
    (await readBytes(file, byteOffset, Math.min(byteLength, TIE_SAMPLE_BYTES))).bytes;
  if (!(await sample(head)).equals(await sample(embedding))) {
    throw new InputError(
      `${head.file}: ${headName} differs from ${embeddingName}, but config.json ties them. ` +
        "Set tie_word_embeddings to false.",
    );
  }
  tensors.delete(headName);
  tensors.set(embeddingName, embedding);
}

function cutIntoPieces(planned: PlannedTensor, stored: StoredTensor): WeightPiece[] {
  const { name: tensor, file, dtype, shape } = stored;
  const format = FLOAT_DTYPES.get(dtype);
  if (!format) {
    throw new InputError(`${file}: ${tensor} is ${dtype}, which is not supported. Use a bf16, f16 or f32 release.`);
  }
  if (shape.join() !== planned.shape.join()) {
    throw new InputError(
      `${file}: ${tensor} has the shape [${shape.join(", ")}], but config.json implies ` +
        `[${planned.shape.join(", ")}]. ${MISMATCH_FIX}`,
    );
  }
  const byteLength = shape.reduce((product, size) => product * size, FORMAT_BYTES[format]);
  if (stored.byteLength !== byteLength) {
    throw new InputError(
      `${file} is corrupt: ${tensor} has ${stored.byteLength} bytes, but its shape needs ${byteLength}. Download it again.`,
    );
  }
  const { weight, layer, columns, transposed } = planned;
  let nextOffset = stored.byteOffset;
  return planned.runs.map(({ firstRow, rows }) => {
    const byteOffset = nextOffset;
    nextOffset += rows * columns * FORMAT_BYTES[format];
    return { tensor, file, byteOffset, format, weight, layer, firstRow, rows, columns, transposed };
  });
}

/** Matches the files' tensors with those that the description implies, one to one. It reads headers, not weights. */
export async function readCheckpoint(
  modelName: string,
  files: readonly string[],
  { spec, architecture }: Description,
): Promise<Weights> {
  const tensors = await readTensors(files);
  const hasPrefix = [...tensors.keys()].some((name) => name.startsWith(architecture.tensors.prefix));
  const names = hasPrefix ? architecture.tensors : { ...architecture.tensors, prefix: "" };
  if (spec.tiedHead) await mergeTiedHead(tensors, `${names.prefix}${names.embedding}.weight`, `${names.head}.weight`);

  const pieces = planTensors(spec, names).flatMap((planned) => {
    const stored = tensors.get(planned.name);
    if (!stored) throw new InputError(`${modelName} lacks the tensor ${planned.name}. ${MISMATCH_FIX}`);
    tensors.delete(planned.name);
    return cutIntoPieces(planned, stored);
  });
  const unexpected = [...tensors.values()].find(({ name }) => !names.ignored.test(name));
  if (unexpected) {
    throw new InputError(
      `${unexpected.file} holds ${unexpected.name}, which this ${architecture.modelType} config has no place for. ` +
        MISMATCH_FIX,
    );
  }

  // Only f32 holds both 16-bit formats exactly.
  const [format, ...others] = new Set(pieces.filter(({ columns }) => columns > 1).map((piece) => piece.format));
  return { kind: "checkpoint", format: format !== undefined && others.length === 0 ? format : "f32", pieces };
}
