// Saves the top of a page as a picture for the docs: npx tsx scripts/page-picture.ts PAGE.html PICTURE.png [SELECTOR]
// The picture ends below the first element that SELECTOR matches, which by default is the first chart and its ranking.
import { pathToFileURL } from "node:url";
import { chromium } from "playwright-core";

const WIDTH = 1160;
const MARGIN = 11;

const [source, path, last = ".lead"] = process.argv.slice(2);
if (!source || !path) throw new Error("Give a page, and the picture to write.");
const browser = await chromium.launch({ executablePath: process.env.CHROMIUM ?? "/usr/bin/chromium" });
try {
  const page = await browser.newPage({ viewport: { width: WIDTH, height: 900 }, deviceScaleFactor: 1.5 });
  await page.goto(pathToFileURL(source).href);
  const box = await page.locator(last).first().boundingBox();
  if (!box) throw new Error(`${last} is not visible in ${source}.`);
  await page.screenshot({
    path,
    fullPage: true,
    clip: { x: 0, y: 0, width: WIDTH, height: box.y + box.height + MARGIN },
  });
} finally {
  await browser.close();
}
