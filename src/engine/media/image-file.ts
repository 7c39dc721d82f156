// Gets an image's bytes, and tells its format. Error messages have no subject: `nameImage` puts the image's name first.
import { readFile, stat } from "node:fs/promises";
import { unescape as percentDecode } from "node:querystring";
import { InputError } from "../../errors.ts";

/** Where an image's bytes are. */
export type ImageFile = { path: string } | { bytes: ArrayBuffer; isDataUrl: boolean };

export type ImageFormat = "JPEG" | "PNG" | "WebP" | "GIF";

const MAX_FILE_BYTES = 2 ** 28;
const HEADER_BYTES = 256;

/** Each is matched against a file's first bytes, as Latin-1. No other of libvips' many parsers is ever run. */
const SIGNATURES: [ImageFormat, RegExp][] = [
  ["JPEG", /^\xff\xd8\xff/],
  ["PNG", /^\x89PNG\r\n/],
  ["WebP", /^RIFF.{4}WEBP/s],
  ["GIF", /^GIF8[79]a/],
];

const REFUSED: [string, RegExp][] = [
  ["a TIFF file", /^(II[*+]\0|MM\0[*+])/],
  ["an AVIF file", /^.{4}ftypavi[fs]/s],
  ["a HEIF file", /^.{4}ftyp(he[iv].|m[is]f1)/s],
  ["audio", /^(RIFF.{4}WAVE|ID3|fLaC|OggS|.{4}ftypM4A)/s],
  ["a video", /^(.{4}ftyp|RIFF.{4}AVI |.E\xdf\xa3)/s],
  ["a BMP file", /^BM/],
  ["a PDF file", /^%PDF/],
  ["an HTML page", /<(!doctype )?html/i],
  ["an SVG or XML file", /<(svg|\?xml)/],
  ["a Git LFS pointer", /^version https:\/\/git-lfs/],
  ["empty", /^$/],
];

export function detectFormat(bytes: Buffer): ImageFormat {
  const header = bytes.toString("latin1", 0, HEADER_BYTES);
  const [format] = SIGNATURES.find(([, signature]) => signature.test(header)) ?? [];
  if (format) return format;
  const [kind = "not in a known image format"] = REFUSED.find(([, signature]) => signature.test(header)) ?? [];
  throw new InputError(`is ${kind}. Give a JPEG, PNG, WebP or GIF image`);
}

export function checkFileSize(bytes: number): void {
  if (bytes > MAX_FILE_BYTES) throw new InputError(`is above the limit of ${MAX_FILE_BYTES / 2 ** 20} MiB`);
}

export function refuseWebAddress(text: string): void {
  if (/^https?:\/\//i.test(text)) throw new InputError("is a web address, which is not fetched. Download it first");
}

async function readPath(path: string): Promise<Buffer> {
  try {
    const stats = await stat(path);
    // A pipe could block forever, and could not be read a second time.
    if (!stats.isFile()) throw new InputError("is not a regular file");
    checkFileSize(stats.size);
    return await readFile(path);
  } catch (error) {
    const { code } = error as NodeJS.ErrnoException;
    if (code === "ENAMETOOLONG") throw new InputError("is too long for a path. Put base64 in a data URL");
    if (code) throw new InputError(code === "ENOENT" ? "does not exist" : `cannot be read (${code})`);
    throw error;
  }
}

function readDataUrl(url: Buffer): Buffer {
  const prefix = /^data:[^,]*;base64,/i.exec(url.toString("latin1", 0, HEADER_BYTES))?.[0];
  if (!prefix) throw new InputError("is a data URL without base64. Start it like data:image/png;base64,");
  const text = url.toString("latin1", prefix.length);
  // Node's decoder skips a percent sign, and would take the two digits after it for data.
  return Buffer.from(text.includes("%") ? percentDecode(text) : text, "base64");
}

export async function readImageFile(file: ImageFile): Promise<Buffer> {
  if ("path" in file) return readPath(file.path);
  return file.isDataUrl ? readDataUrl(Buffer.from(file.bytes)) : Buffer.from(file.bytes);
}
