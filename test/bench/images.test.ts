import { execFileSync } from "node:child_process";
import { mkdirSync, realpathSync, symlinkSync, truncateSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import sharp from "sharp";
import { expect, test } from "vitest";
import { checkImageFile, isImageUrl, MAX_IMAGE_BYTES } from "../../src/bench/datasets/image-files.ts";
import { loadImage } from "../../src/bench/workload/images.ts";
import { scratchFolder } from "./support.ts";

const decoded = ({ base64 }) => Buffer.from(base64.toString(), "base64");
const draw = async (width, height, seed) => decoded(await loadImage({ kind: "synthetic", width, height, seed }));

/** A dataset's folder, and one beside it whose name starts alike. Each has an image. */
async function folders() {
  const root = realpathSync(scratchFolder());
  const [own, other] = ["data", "data-2"].map((name) => join(root, name));
  for (const folder of [own, other]) {
    mkdirSync(folder);
    writeFileSync(join(folder, "a.jpg"), await draw(16, 16, 0));
  }
  return { own, other };
}

test.each([
  [1, 1],
  [333, 77],
  [1920, 1080],
])("a synthetic image of %i x %i decodes with no warning", async (width, height) => {
  const { info } = await sharp(await draw(width, height, 1), { failOn: "warning" })
    .raw()
    .toBuffer({ resolveWithObject: true });
  expect(info).toMatchObject({ width, height, channels: 3 });
});

test("a synthetic image has a photo's size, and its seed alone decides its pixels", async () => {
  expect((await draw(2048, 1536, 1)).length / 1e6).toBeCloseTo(1, 1);
  const images = await Promise.all([0, 1, 2 ** 32, 2 ** 32 + 1, 1].map((seed) => draw(16, 16, seed)));
  const pixels = await Promise.all(images.map(async (image) => (await sharp(image).raw().toBuffer()).toString("hex")));
  expect(pixels.map((each) => pixels.indexOf(each))).toEqual([0, 1, 2, 3, 1]);
});

test.each(["jpeg", "png", "gif", "webp", "tiff"] as const)(
  "a %s is sent as its own bytes, whatever its name",
  async (format) => {
    const { own } = await folders();
    const image = await sharp(await draw(16, 16, 0))
      .toFormat(format)
      .toBuffer();
    // Long enough to be encoded in several pieces.
    const bytes = Buffer.concat([image, await draw(1100, 1100, 0)]);
    writeFileSync(join(own, "é 1.jpg"), bytes);
    const { mediaType, base64 } = await loadImage(checkImageFile("é 1.jpg", [own]));
    expect([mediaType, base64.toString() === bytes.toString("base64")]).toEqual([`image/${format}`, true]);
  },
);

test("an image outside the dataset's folder needs --image-dir, by whatever route", async () => {
  const { own, other } = await folders();
  symlinkSync(join(other, "a.jpg"), join(own, "link.jpg"));
  symlinkSync(other, join(own, "linked"));
  for (const name of ["../data-2/a.jpg", join(other, "a.jpg"), "link.jpg", "linked/a.jpg"]) {
    expect(() => checkImageFile(name, [own])).toThrow(/outside .*--image-dir/);
    expect(checkImageFile(name, [other, own])).toEqual({ kind: "file", path: join(other, "a.jpg") });
  }
  expect(() => checkImageFile(join(own, "a.jpg"), [])).toThrow(/no folder of its own/);
});

test("what is not a sendable image is refused before the run", async () => {
  const { own } = await folders();
  writeFileSync(join(own, "text.png"), "BM is how this text starts.");
  execFileSync("mkfifo", [join(own, "pipe.png")]);
  truncateSync(join(own, "a.jpg"), MAX_IMAGE_BYTES + 1);
  const problems = {
    "b.jpg": "no such file",
    "text.png": "not a JPEG",
    "pipe.png": "not a file",
    "a.jpg": "limit is 20.0 MB",
  };
  for (const [name, problem] of Object.entries(problems)) expect(() => checkImageFile(name, [own])).toThrow(problem);
  await expect(loadImage({ kind: "file", path: join(own, "text.png") })).rejects.toThrow("changed after");
});

test("a URL is told from a path", () => {
  const names = ["https://a.test/a.png", "data:image/png;base64,AA", "file:///a.png", "a.png", "/a.png", "12:30.png"];
  expect(names.map(isImageUrl)).toEqual([true, true, true, false, false, false]);
});
