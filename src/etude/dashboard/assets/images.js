// Images in tasks, messages and answers. Only the four types of file that a run stores are ever shown.
import { el } from "./dom.js";

const REFERENCE = /^data:[^,]{0,100};file,([0-9a-f]{64}\.(?:png|jpeg|webp|gif))$/;
const INLINE = /^data:image\/(?:png|jpeg|webp|gif);base64,(?:iVBORw|\/9j\/|UklGR|R0lGOD)/; // in older runs

export class Picture {
  constructor(name, src) {
    Object.assign(this, { name, src });
  }

  toJSON() {
    return `[image ${this.name.slice(0, 8)}]`;
  }
}

/** A copy in which each image is a `Picture`. `locate` gives a stored file's address, if it has one. */
export function withPictures(value, locate) {
  if (typeof value === "string") {
    const name = value.match(REFERENCE)?.[1];
    if (name) return new Picture(name, locate(name));
    return INLINE.test(value) ? new Picture(value.slice(-40), value) : value;
  }
  if (Array.isArray(value)) return value.map((item) => withPictures(item, locate));
  if (value == null || typeof value !== "object") return value;
  return Object.fromEntries(Object.entries(value).map(([key, item]) => [key, withPictures(item, locate)]));
}

export function picturesIn(value) {
  if (value instanceof Picture) return [value];
  return value != null && typeof value === "object" ? Object.values(value).flatMap(picturesIn) : [];
}

/** A thumbnail, which a click enlarges. */
export function pictureView({ name, src }) {
  if (!src) return el("span.absent", {}, "This image is not in the report.");
  const onerror = () => button.replaceWith(el("span.absent", {}, "This image cannot be shown."));
  const onclick = () => button.setAttribute("aria-expanded", button.ariaExpanded !== "true");
  const image = el("img", { src, alt: `Image ${name.slice(0, 8)}`, onerror });
  const button = el("button.picture", { onclick, "aria-expanded": "false" }, image);
  return button;
}
