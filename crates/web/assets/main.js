// Routes, refreshing, signing in and keys.

const PAUSE_MS = 2000;
const LIVE_PAUSE_MS = 500;
/** A page that is slow to get rests this many times as long, so that it cannot keep the server busy. */
const REST_FACTOR = 4;

const SECTIONS = [["/", "Apps"], ["/hosts", "Hosts"], ["/events", "Events"]];
const ROUTES = [
  [/^\/$/, appsPage],
  [/^\/apps\/(\d+)(?:\/(timeline|tasks|vtasks|slots|events|report))?$/, appPage],
  [/^\/tasks\/(\d+)$/, taskPage],
  [/^\/vtasks\/(\d+)$/, vtaskPage],
  [/^\/hosts$/, hostsPage],
  [/^\/events$/, eventsPage],
  [/^/, () => Promise.reject(Object.assign(new Error("there is no such page"), { status: 404 }))],
];

const main = document.querySelector("main");
const shown = { path: null, timer: null, silentSince: null };

function currentRoute() {
  const [path, query] = (location.hash.slice(1) || "/").split("?");
  return { path, query: Object.fromEntries(new URLSearchParams(query)) };
}

function signInPage(why) {
  function onsubmit(event) {
    event.preventDefault();
    localStorage.token = event.target.elements.token.value.replace(/[^!-~]/g, "");
    refresh();
  }
  const field = h("input", {
    name: "token",
    type: "password",
    "aria-label": "Token",
    placeholder: "Token",
    autocomplete: "off",
    required: "",
  });
  const advice = prose(
    "Open the address that `scalebox dashboard` prints, or paste a token from `scalebox token create --role read-only`.",
  );
  return h(
    "section.card.login",
    h("h1", "Sign in"),
    h("p", advice),
    why && h("p.toned.bad", why),
    h("form.row", { onsubmit }, field, h("button", "Sign in")),
  );
}

function forgetToken(refusal) {
  Object.assign(session, { role: null, refusal });
  localStorage.removeItem("token");
}

function signOut() {
  forgetToken(null);
  refresh();
}

/** What is shown stays while the server is away, and must not pass for live. */
function showAbsence(error) {
  const text = error
    ? `No answer from the server since ${clock((shown.silentSince ??= new Date()))}; trying again. ` +
      "If it has been started anew, `scalebox dashboard` prints its new address."
    : "";
  if (!error) shown.silentSince = null;
  fill(document.getElementById("absence"), text ? prose(text).map((part) => h("span", part)) : []);
  main.classList.toggle("stale", Boolean(error));
  const role = session.role === "admin" ? "live" : "live, read-only";
  document.getElementById("state").textContent = session.role && !error ? role : "";
}

/** Throws while the server is away. */
async function build(route) {
  if (!localStorage.token) return signInPage(session.refusal);
  try {
    session.role ??= (await get("/status")).role;
    const [pattern, page] = ROUTES.find(([candidate]) => candidate.test(route.path));
    return await page(route, ...pattern.exec(route.path).slice(1));
  } catch (error) {
    if (error.status === 401 || error.status === 403) {
      forgetToken(error.message);
      return signInPage(error.message);
    }
    if (!(error.status < 500)) throw error;
    return [heading("Nothing here"), card("", empty(error.message, ". ", link("/", {}, "See all apps")))];
  }
}

async function refresh() {
  clearTimeout(shown.timer);
  looking.abort();
  looking = new AbortController();
  const [{ signal }, route, began] = [looking, currentRoute(), performance.now()];
  const { content, error } = await build(route).then((content) => ({ content }), (error) => ({ error }));
  if (signal.aborted) return;
  if (error && !error.status) console.warn(error);
  showAbsence(error);
  document.getElementById("sign-out").hidden = !localStorage.token;
  const section = SECTIONS.findLast(([path]) => route.path.startsWith(path));
  fill(
    document.getElementById("sections"),
    SECTIONS.map((entry) => h("a", { href: `#${entry[0]}`, "aria-current": entry === section && "page" }, entry[1])),
  );
  // Another page's content must not stand under this address.
  if (content || shown.path !== location.hash) fill(main, [content]);
  if (shown.path !== location.hash) scrollTo(0, 0);
  shown.path = location.hash;
  // A tab that nobody sees costs the server nothing.
  if (localStorage.token && !document.hidden) {
    const rest = error ? 0 : REST_FACTOR * (performance.now() - began);
    shown.timer = setTimeout(refresh, Math.max(route.isLive ? LIVE_PAUSE_MS : PAUSE_MS, rest));
  }
}

function switchTheme() {
  const current = document.documentElement.dataset.theme ??
    (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light");
  localStorage.theme = document.documentElement.dataset.theme = current === "dark" ? "light" : "dark";
}

function stepThrough(items, from, step) {
  return items[Math.min(Math.max(items.findIndex(from) + step, 0), items.length - 1)];
}

const moveToRow = (step) =>
  stepThrough([...main.querySelectorAll(".node, tbody tr")], (row) => row.contains(document.activeElement), step);
const focusIn = (row) => (row?.querySelector("a, button") ?? row)?.focus();
const moveToTab = (step) =>
  stepThrough([...document.querySelectorAll("#tabs a")], (tab) => tab.ariaCurrent, step)?.click();

const KEYS = [
  ["a", "Apps", () => (location.hash = "/")],
  ["h", "Hosts", () => (location.hash = "/hosts")],
  ["e", "Events", () => (location.hash = "/events")],
  ["]", "The app's next view", () => moveToTab(1)],
  ["[", "The app's view before", () => moveToTab(-1)],
  ["j", "Next row; Enter opens it", () => focusIn(moveToRow(1))],
  ["k", "The row before", () => focusIn(moveToRow(-1))],
  ["t", "Light or dark", switchTheme],
  ["?", "These keys", showKeys],
];

function showKeys() {
  ask(h("div", table([["Key", ([key]) => h("kbd", key)], ["Goes to", ([, meaning]) => meaning]], KEYS), h("p")));
}

function onKey(event) {
  if (event.ctrlKey || event.metaKey || event.altKey || event.target.closest("input, select, dialog")) return;
  KEYS.find(([key]) => key === event.key)?.[2]();
}

const givenToken = new URLSearchParams(location.search).get("token");
if (givenToken) {
  localStorage.token = givenToken;
  history.replaceState(null, "", `/${location.hash}`);
}
if (localStorage.theme) document.documentElement.dataset.theme = localStorage.theme;
document.getElementById("theme").onclick = switchTheme;
document.getElementById("help").onclick = showKeys;
document.getElementById("sign-out").onclick = signOut;
document.addEventListener("keydown", onKey);
document.addEventListener("visibilitychange", refresh);
addEventListener("hashchange", refresh);
refresh();
