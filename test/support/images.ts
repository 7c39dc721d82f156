import { createHash } from "node:crypto";
import { readFileSync } from "node:fs";
import { join } from "node:path";
import sharp from "sharp";
import type { PixelSize, Vision } from "../../src/engine/models/vision.ts";

/** A part is a text, or the width and height of a drawn image. */
export interface ChatCase {
  chat: { role: string; content: (string | [number, number])[] }[];
  tokens: number;
  pieces: number;
  /** Of the token ids and each piece's description. */
  digest: string;
}

export interface ProcessorCase {
  tokenizer: string;
  addedTokens: object;
  template: string;
  vision: Vision;
  config: Record<string, unknown>;
  chats: ChatCase[];
}

export const imagePath = (name: string) => join(import.meta.dirname, "../fixtures/images", name);
export const readImage = (name: string) => readFileSync(imagePath(name));
export const dataUrl = (bytes: Buffer) => `data:image/png;base64,${bytes.toString("base64")}`;

/** Written by scripts/fixtures/make_images.py. */
export const EXPECTED: {
  files: Record<string, string>;
  resizes: [filter: "lanczos", width: number, height: number, description: string][];
  processors: Record<string, ProcessorCase>;
  smolvlm: ChatCase[];
} = JSON.parse(readImage("expected.json").toString());

export const digest = (data: Uint8Array | string) => createHash("sha256").update(data).digest("hex").slice(0, 16);

export const describePixels = ({ width, height }: PixelSize, rgb: Uint8Array) => `${width}x${height} ${digest(rgb)}`;

/** The picture that make_images.py draws, as RGBA. */
export function drawPixels(width: number, height: number): Uint8Array<ArrayBuffer> {
  const pixels = new Uint8Array(4 * width * height).fill(255);
  for (let y = 0; y < height; y++) {
    for (let x = 0; x < width; x++) {
      for (let c = 0; c < 3; c++) {
        const isNoise = (Math.floor(x / 5) + Math.floor(y / 7) + c) % 3 === 0;
        pixels[4 * (y * width + x) + c] = isNoise
          ? (x * x * 7 + y * y * 13 + x * y * 5 + c * 89) % 256
          : ((Math.floor(x / 9) + Math.floor(y / 4)) % 2) * 255;
      }
    }
  }
  return pixels;
}

export function drawPng(width: number, height: number): Promise<Buffer> {
  return sharp(drawPixels(width, height), { raw: { width, height, channels: 4 } })
    .png({ compressionLevel: 1 })
    .toBuffer();
}
