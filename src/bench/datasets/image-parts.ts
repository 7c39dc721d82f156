// A record's images, as parts of its messages.
import { isObject } from "../../json.ts";
import type { Conversation, Message, Part, Turn } from "./conversation.ts";
import { type Field, isText, NAMES, plainName, type RecordFields } from "./fields.ts";
import { checkImageFile, isImageUrl } from "./image-files.ts";

/** LLaVA's `<image>` with the line break beside it, or evalscope's `<image 1>`. */
const PLACEHOLDER = /\n?<image(?: (\d+))?>\n?/g;
const IMAGE_FILE = /\.(jpe?g|jfif|png|gif|webp|bmp|tiff?|avif|heic|svg)$/i;

/** AIPerf lists texts and images as strings, or as objects with `contents`. */
export function listContents(value: unknown): unknown[] {
  return [value].flat().flatMap((item) => (isObject(item) && Array.isArray(item.contents) ? item.contents : [item]));
}

/** A field named `image` may also hold a label, such as a container's image. */
function namesImages(value: unknown): boolean {
  return listContents(value).every((name) => isText(name) && (isImageUrl(name) || IMAGE_FILE.test(name.trim())));
}

const MEDIA_FIELDS = new Set([...NAMES.images, ...NAMES.otherMedia].map(plainName));
const CONTAINER_IMAGE = /^[\w./-]+(:[\w.-]+|@sha256:\w+)$/;

/** For a field that was not read: whether it holds media, such as a sound, or an image in an unknown form. */
export function holdsMedia([name, value]: Field): boolean {
  if (!MEDIA_FIELDS.has(plainName(name).replace(/\d+$/, ""))) return false;
  return typeof value === "object" || (typeof value === "string" && !CONTAINER_IMAGE.test(value));
}

/** The paths and URLs in a record's image fields, or in `image_1`, `image_2` and so on. */
export function takeImages(record: RecordFields): string[] {
  const named = record.takeFirst(NAMES.images, namesImages);
  const images = named === undefined ? [] : listContents(named);
  for (let at = 1; record.find([`image_${at}`], namesImages); at++) images.push(record.take(`image_${at}`));
  return (images as string[]).map((name) => name.trim());
}

const imagePart = (url: string): Part => ({ type: "image_url", image_url: { url } });
const textParts = (text: string): Part[] => (text === "" ? [] : [{ type: "text", text }]);
const partsOf = ({ content }: Message) => (typeof content === "string" ? textParts(content) : (content ?? []));

/** Puts each image at its placeholder. Those that have none go before the text of the first user message. */
export function placeImages(messages: Message[], images: string[]): Message[] {
  if (images.length === 0) return messages;
  const unplaced = new Set(images.keys());
  const place = (at: number | undefined = unplaced.values().next().value) => {
    if (at === undefined || images[at] === undefined) return undefined;
    unplaced.delete(at);
    return imagePart(images[at]);
  };
  const fill = (part: Part): Part[] => {
    // Hugging Face's chat datasets mark an image's place with an empty part.
    if (part?.type === "image" && part.image == null) return [place() ?? part];
    if (typeof part?.text !== "string") return [part];
    const parts: Part[] = [];
    let from = 0;
    for (const { 0: mark, 1: number, index } of part.text.matchAll(PLACEHOLDER)) {
      const image = place(number === undefined ? undefined : Number(number) - 1);
      if (!image) continue;
      parts.push(...textParts(part.text.slice(from, index)), image);
      from = index + mark.length;
    }
    return from === 0 ? [part] : [...parts, ...textParts(part.text.slice(from))];
  };
  const canHold = ({ role, content }: Message) =>
    role === "user" && (typeof content === "string" || Array.isArray(content));
  const placed = messages.map((message) => {
    const content = canHold(message) ? partsOf(message).flatMap(fill) : [];
    return content.some((part) => part?.type === "image_url") ? { ...message, content } : message;
  });
  const first = placed.findIndex(canHold);
  if (unplaced.size === 0 || first < 0) return placed;
  const leading = [...unplaced].map((at) => imagePart(images[at] as string));
  return placed.with(first, { ...placed[first], content: [...leading, ...partsOf(placed[first] as Message)] });
}

/** vLLM's and Qwen's datasets write `{ type: "image", image }`, and some write `image_url` as a string. */
function findFile(part: Part, folders: readonly string[]): Part {
  const isShort = part.type === "image" && typeof part.image === "string";
  if (part.type !== "image_url" && !isShort && !isObject(part.image_url)) return part;
  const given = isShort ? part.image : part.image_url;
  const image = isObject(given) ? given : { url: given };
  // Only the harness may make an image source, or a record could name any file as one.
  const name = typeof image.url === "string" ? image.url : JSON.stringify(image.url ?? "");
  const url = isImageUrl(name) ? name : checkImageFile(name, folders);
  return { ...(isShort ? { type: "image_url" } : part), image_url: { ...image, url } };
}

/** Replaces the name of each local image with its checked source. Throws if one can't be sent. */
export function findImageFiles({ history, turns }: Conversation, folders: readonly string[]): void {
  for (const messages of [history, ...turns.map(({ prompt }: Turn) => prompt)]) {
    for (const message of Array.isArray(messages) ? messages : []) {
      if (Array.isArray(message.content)) message.content = message.content.map((part) => findFile(part, folders));
    }
  }
}
