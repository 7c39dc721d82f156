import type { ImageLoader, PromptImage, PromptPiece } from "../media/types.ts";

/** An image of a prompt, with the memory that decoding it takes. */
export type ImageSpec = PromptImage & Pick<ImageLoader, "pixelBytes" | "peakBytes">;

export interface RequestImage extends ImageSpec {
  /** Its place among the prompt's images. */
  index: number;
  /** Requests share an image's pixels and encoder output if their keys are equal. */
  key: string;
  /** Whether the statistics have it yet, as encoded or as reused. */
  isCounted: boolean;
}

export interface RequestPiece extends PromptPiece {
  image: RequestImage;
  /** Its place among the image's pieces. */
  index: number;
  key: string;
}

/** A prompt's images. The choices of a request share them. */
export class RequestImages {
  readonly images: readonly RequestImage[];
  /** In the prompt's order. */
  readonly pieces: readonly RequestPiece[];
  /** The position after the last placeholder. */
  readonly end: number;
  /** For the prefix cache: what fills the placeholders of each block that has any. */
  readonly blockKeys: (string | undefined)[] = [];

  /** Only requests of one `scope` share pixels and encoder output. */
  constructor(specs: readonly ImageSpec[], scope: string, blockSize: number) {
    this.images = specs.map((spec, index) => ({ ...spec, index, key: `${scope} ${spec.hash}`, isCounted: false }));
    this.pieces = this.images.flatMap((image) =>
      image.pieces.map((piece, index) => ({ ...piece, image, index, key: `${image.key} ${index}` })),
    );
    this.end = Math.max(...this.pieces.slice(-1).map(({ start, tokens }) => start + tokens));
    for (const { image, index, start, tokens } of this.pieces) {
      const content = `${image.hash} ${index} ${start};`;
      for (let block = Math.floor(start / blockSize); block * blockSize < start + tokens; block++) {
        this.blockKeys[block] = (this.blockKeys[block] ?? "") + content;
      }
    }
  }

  /** The pieces that have a placeholder at `position` or later. */
  listPiecesFrom(position: number): RequestPiece[] {
    return this.pieces.filter(({ start, tokens }) => start + tokens > position);
  }
}
