// Inputs that are bound to a name in the URL. Each has `sync`, which shows the URL's value.
import { el, fill } from "./dom.js";
import { amendState, changeState, readState } from "./state.js";

const TYPING_PAUSE_MS = 250;

/** A change `also` sets other names. With `replace`, the Back button skips it. */
export function choice(label, name, options, { also, replace } = {}) {
  const onchange = () => (replace ? amendState : changeState)({ [name]: select.value, ...also });
  const select = el("select", { name, onchange });
  let listed;
  const sync = (current = readState()[name] ?? "", choices = options) => {
    if (listed !== JSON.stringify(choices))
      fill(
        select,
        choices.map(([value, text]) => el("option", { value }, text)),
      );
    listed = JSON.stringify(choices);
    select.value = current;
  };
  return Object.assign(el("label.field", {}, el("span", {}, label), select), { sync });
}

/** The Back button undoes all that was typed in one go. */
export function entry(label, name, attributes, { also }) {
  let timer, typed;
  const commit = () => {
    timer = null;
    if (!(input.isConnected && input.validity.valid)) return;
    const goesOn = typed && typed === readState()[name];
    typed = input.value;
    (goesOn ? amendState : changeState)({ [name]: input.value, ...also });
  };
  const oninput = () => {
    clearTimeout(timer);
    timer = setTimeout(commit, TYPING_PAUSE_MS);
  };
  const input = el("input", {
    name,
    autocomplete: "off",
    oninput,
    onblur: () => (typed = null),
    ...attributes,
  });
  const sync = () => {
    const value = readState()[name] ?? "";
    const typing = timer || (input === document.activeElement && !input.validity.valid);
    if (!typing && input.value !== value) input.value = value;
  };
  return Object.assign(el("label.field", {}, el("span", {}, label), input), { sync });
}

/** On unless the URL says otherwise. */
export function toggle(label, name) {
  const box = el("input", {
    type: "checkbox",
    name,
    onchange: () => amendState({ [name]: box.checked ? null : "off" }),
  });
  return Object.assign(el("label.toggle", {}, box, label), { sync: () => (box.checked = isOn(name)) });
}

export const isOn = (name) => readState()[name] !== "off";

/** The arrow keys move through a list of links, opening each. */
export function stepThroughLinks(event) {
  const by = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  const links = [...event.currentTarget.querySelectorAll("a")];
  const next = by && links[links.indexOf(document.activeElement) + by];
  if (!next) return;
  event.preventDefault();
  next.focus();
  location.replace(next.href);
}
