// Images for a chat. Each is scaled down here, since the whole history goes with every message.
import { element } from "./api.js";

const LONGEST_SIDE = 1600;

/** A file as a data: URL, upright and on white. */
export async function asDataUrl(file) {
  const bitmap = await createImageBitmap(file).catch(() => {
    throw new Error(`${file.name} is not an image that this browser can read. Choose a PNG, JPEG, WebP or GIF.`);
  });
  const scale = Math.min(1, LONGEST_SIDE / Math.max(bitmap.width, bitmap.height));
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.max(1, Math.round(side * scale)));
  const canvas = Object.assign(element("canvas"), { width, height });
  const context = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
  context.fillRect(0, 0, width, height);
  context.drawImage(bitmap, 0, 0, width, height);
  return canvas.toDataURL("image/jpeg", 0.9);
}

export function shownPicture({ url }) {
  return Object.assign(element("img", "picture"), { src: url, alt: "An image that you sent" });
}
