// The only way that anything reaches the page. A string becomes a text node, never markup.

function build(node, classes, attributes, children) {
  node.classList.add(...classes);
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (value == null || value === false) continue;
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (name.startsWith("--")) node.style.setProperty(name, value);
    else node.setAttribute(name, value === true ? "" : value);
  }
  for (const child of present(children)) node.append(child);
  return node;
}

const present = (children) =>
  children.flat(Infinity).filter((child) => child != null && child !== false && child !== "");

/** `el("a.quiet", { href }, "text")`. An attribute may also be a listener or a CSS variable. */
export function el(selector, attributes, ...children) {
  const [tag, ...classes] = selector.split(".");
  return build(document.createElement(tag), classes, attributes, children);
}

export function svg(selector, attributes, ...children) {
  const [tag, ...classes] = selector.split(".");
  return build(document.createElementNS("http://www.w3.org/2000/svg", tag), classes, attributes, children);
}

/** Sets a node's children. The keyboard's focus moves to the new node with the same `data-key`. */
export function fill(parent, ...children) {
  const nodes = present(children);
  if (nodes.length === parent.childNodes.length && nodes.every((n, i) => n === parent.childNodes[i])) return;
  const key = parent.contains(document.activeElement) && document.activeElement.dataset.key;
  parent.replaceChildren(...nodes);
  if (!key) return;
  [...parent.querySelectorAll("[data-key]")]
    .find((n) => n.dataset.key === key)
    ?.focus({ preventScroll: true });
}

/** Fills a node again only when the key changes, since that clears what a person has selected in it. */
export function filledOnChange(node) {
  let shownKey;
  return (key, content) => {
    if (JSON.stringify(key) !== shownKey) fill(node, content());
    shownKey = JSON.stringify(key);
  };
}

export const emptyNote = (title, text) =>
  el("div.empty", {}, el("strong", {}, title), text && el("p", {}, text));

/** A place whose content is loaded. Asking for the same key again does nothing, and a new key cancels the old. */
export function loadingInto(node, onFilled) {
  let shownKey, loading;
  return async (key, load) => {
    if (JSON.stringify(key) === shownKey) return;
    shownKey = JSON.stringify(key);
    loading?.abort();
    const { signal } = (loading = new AbortController());
    node.setAttribute("aria-busy", "true");
    const content = await load(signal).catch((error) => {
      if (!signal.aborted) shownKey = null;
      return emptyNote("Could not load this", error.message);
    });
    if (signal.aborted) return;
    fill(node, content);
    node.removeAttribute("aria-busy");
    onFilled?.(node);
  };
}
