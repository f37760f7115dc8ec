// Building and updating the page, and talking to the API. Text only ever becomes text nodes, never markup.

const PATIENCE_MS = 10_000;
const SVG_TAGS = new Set(["svg", "path", "rect", "marker", "title", "svg:a"]);
const HANDLERS = ["onclick", "onchange", "onsubmit"];

/** `h("td.number", {title}, "text", child)`. The attributes may be left out; empty children are skipped. */
function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag.replace("svg:", ""))
    : document.createElement(tag);
  const { css = {}, ...attributes } = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (HANDLERS.includes(name)) node[name] = value;
    else if (value != null && value !== false) node.setAttribute(name, value);
  }
  const classNames = [...classes, attributes.class].filter(Boolean).join(" ");
  if (classNames) node.setAttribute("class", classNames);
  Object.assign(node.style, css);
  node.append(...present(children));
  return node;
}

const present = (children) => children.flat(Infinity).filter((child) => child != null && child !== false);

/** Makes `old` look like `fresh` in place, so that focus, selection and scrolling outlast a refresh. */
function patch(old, fresh) {
  // A row's buttons act on its item, so a row is never turned into another under the pointer.
  if (old.nodeName !== fresh.nodeName || old.dataset?.key !== fresh.dataset?.key) return old.replaceWith(fresh);
  if (old.nodeType === Node.TEXT_NODE) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return;
  }
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (value === old.getAttribute(name)) continue;
    if (name === "style") old.style.cssText = fresh.style.cssText;
    else if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  for (const name of HANDLERS) old[name] = fresh[name];
  fill(old, [...fresh.childNodes]);
  if (old.nodeName === "SELECT" && !old.matches(":focus")) old.value = old.querySelector("[selected]")?.value;
}

function fill(parent, children) {
  const [old, fresh] = [[...parent.childNodes], present(children)];
  fresh.forEach((child, index) => (old[index] ? patch(old[index], child) : parent.append(child)));
  old.slice(fresh.length).forEach((child) => child.remove());
}

function withQuery(path, parameters = {}) {
  const query = new URLSearchParams(Object.entries(parameters).filter(([, value]) => value != null && value !== ""));
  return query.size ? `${path}?${query}` : path;
}

async function request(method, path, { body, signal } = {}) {
  const headers = { Authorization: `Bearer ${localStorage.token}`, "Content-Type": "application/json" };
  const response = await fetch(`/api/v1${path}`, { method, headers, body: body && JSON.stringify(body), signal });
  if (response.ok) return response;
  throw Object.assign(new Error((await response.json()).error), { status: response.status });
}

/** Of the present refresh. The next one ends it, and with it any long search. */
let looking = new AbortController();

/** A server that is frozen or cut off gives no error, only silence. */
const look = (path) =>
  request("GET", path, { signal: AbortSignal.any([looking.signal, AbortSignal.timeout(PATIENCE_MS)]) });
const get = async (path, parameters) => (await look(withQuery(path, parameters))).json();

/** Reads page after page, until there are `wanted` items or no more. */
async function list(path, parameters = {}, wanted = Infinity) {
  const found = { items: [], next: parameters.after };
  do {
    const limit = Math.min(wanted - found.items.length, 1000);
    const page = await get(path, { ...parameters, after: found.next, limit });
    found.items.push(...page.items);
    found.next = page.next;
  } while (found.next != null && found.items.length < wanted);
  return found;
}

const number = (value) => value.toLocaleString("en-US");
const rounded = (value) =>
  value.toLocaleString("en-US", { maximumFractionDigits: value >= 100 ? 0 : value >= 1 ? 1 : 2 });
const brief = (value) =>
  value < 10_000 ? number(value) : value.toLocaleString("en-US", { notation: "compact", maximumSignificantDigits: 3 });
const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
const excerpt = (text, most = 200) => (text.length > most ? `${text.slice(0, most)}…` : text);
const timeOf = (shown) => new Date(shown.replace(/(\d\d)$/, ":$1"));
const clock = (date) => date.toLocaleTimeString("en-GB");
const moment = (date) =>
  (date.toDateString() === new Date().toDateString() ? "" : `${date.toLocaleDateString("sv-SE")} `) + clock(date);

/** Output as a terminal would leave it: no colour codes, and of a line that was drawn again and again, the last. */
const printed = (text) =>
  text.replace(/\x1b\[[0-?]*[ -/]*[@-~]/g, "").split("\n").map((line) => line.split("\r").findLast(Boolean)).join("\n");

function duration(seconds) {
  if (seconds < 1) return `${rounded(seconds * 1000)} ms`;
  if (seconds < 120) return `${seconds < 10 ? rounded(seconds) : Math.round(seconds)} s`;
  return seconds < 7200 ? `${rounded(seconds / 60)} min` : `${rounded(seconds / 3600)} h`;
}

function rate(perSecond) {
  if (perSecond >= 1) return `${rounded(perSecond)}/s`;
  return perSecond * 60 >= 1 ? `${rounded(perSecond * 60)}/min` : `${rounded(perSecond * 3600)}/h`;
}

function size(bytes) {
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), 4);
  return `${rounded(bytes / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}
