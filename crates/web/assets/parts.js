// The pieces that pages are made of.

const PAGE_ROWS = 100;
const session = { role: null, refusal: null };

const total = (counts) => ended(counts) + counts.running + waiting(counts);
const ended = (counts) => counts.succeeded + counts.failed + counts.cancelled;
const waiting = (counts) => counts.initial + counts.blocked + counts.ready + counts.queued;

const link = (path, parameters, ...text) => h("a", { href: `#${withQuery(path, parameters)}` }, text);
const taskLink = (id) => link(`/tasks/${id}`, {}, id);
const badge = (word, tone = word) => h("span.badge", { class: tone.toLowerCase().replace(/[^a-z]/g, "") }, word);
const faint = (...text) => h("span.faint", text);
const card = (title, ...content) => h("section.card", { "data-key": title }, title && h("h2", title), content);
const empty = (...text) => h("p.empty", text);
const legend = (tone, text) => h("span.legend", { class: tone }, h("i"), text);
const spaced = (items, gap = " ") => items.flatMap((item, index) => (index ? [gap, item] : [item]));
const tile = (title, value, ...notes) => h("div.card", h("small", title), h("strong", value), notes);

const when = (shown) => h("time", { title: shown }, moment(timeOf(shown)));

/** The engine's messages name commands in backticks. */
const prose = (text) => text.split("`").map((part, index) => (index % 2 ? h("code", part) : part));

function heading(title, marks, actions, crumbs) {
  document.title = `${title} · scalebox`;
  return h(
    "div",
    crumbs && h("div.crumbs", spaced(crumbs, " / ")),
    h("div.row", h("h1", title), marks, h("div.row.end", actions)),
  );
}

/** Each column is its title, a function that gives a row's cell, and perhaps classes. In a narrow window a `wide` one
 * is left out, and a `text` or `full` one gets a line of its own. */
function table(columns, rows, otherwise) {
  if (!rows.length) return empty(otherwise);
  const cells = (row) => columns.map(([, cell, kind]) => h("td", { class: kind }, cell(row)));
  const head = columns.map(([title, , kind]) => h("th", { class: kind?.replace("text", ""), scope: "col" }, title));
  const body = h("tbody", rows.map((row) => h("tr", { "data-key": row.id }, cells(row))));
  const isStacked = columns.some(([, , kind]) => /text|full/.test(kind));
  return h("div.scroll", h("table", { class: isStacked && "stacked" }, h("thead", h("tr", head)), body));
}

function facts(pairs) {
  const known = pairs.filter(([, value]) => value != null && value !== false);
  return h("dl", known.map(([name, value]) => h("div", h("dt", name), h("dd", value))));
}

/** The rest of the bar is what waits, and what is `toCome`. */
function progress(counts, toCome = 0) {
  const parts = ["succeeded", "failed", "cancelled", "running"].filter((status) => counts[status]);
  const label = parts.map((status) => `${number(counts[status])} ${status}`).concat(
    `${number(waiting(counts))} waiting`,
  ).join(", ");
  const whole = total(counts) + toCome;
  const part = (status) => h("i", { class: status, css: { width: `${(100 * counts[status]) / whole}%` } });
  return h("div.progress", { role: "img", title: label, "aria-label": label }, parts.map(part));
}

function toast(text, tone = "") {
  const box = document.getElementById("toast");
  Object.assign(box, { textContent: text, className: tone });
  clearTimeout(toast.timer);
  toast.timer = setTimeout(() => (box.textContent = ""), tone ? 8000 : 3000);
}

/** Resolves to whether the dialog was left by its `accept` button. */
function ask(content, accept) {
  const dialog = document.querySelector("dialog");
  const button = (kind, label, answer) => h(kind, { onclick: () => dialog.close(answer) }, label);
  dialog.returnValue = "";
  dialog.replaceChildren(
    content,
    h("div.row", button("button.end", accept ? "Go back" : "Close", ""), accept && button("button.bad", accept, "yes")),
  );
  dialog.showModal();
  return new Promise((resolve) => (dialog.onclose = () => resolve(dialog.returnValue === "yes")));
}

/** A button that changes something. With a `warning` it asks first. A read-only token sees none. */
function action(label, path, { body, warning, method = "POST", then } = {}) {
  async function onclick() {
    if (warning && !(await ask(h("p", warning), label))) return;
    try {
      const response = await request(method, path, { body });
      const count = response.status === 200 && (await response.json()).count;
      toast(count === 0 ? `${label}: there was nothing to change` : `${label}: done`);
      if (then) location.hash = then;
    } catch (error) {
      toast(error.message, "bad");
    }
    refresh();
  }
  return session.role === "admin" &&
    h("button", { type: "button", class: warning && "bad", "data-key": path, onclick }, label);
}

function download(label, path, name) {
  async function onclick() {
    try {
      toast(`Fetching ${name}…`);
      const href = URL.createObjectURL(await (await request("GET", path)).blob());
      h("a", { href, download: name }).click();
      setTimeout(() => URL.revokeObjectURL(href), 60_000);
    } catch (error) {
      toast(error.message, "bad");
    }
  }
  return h("button", { type: "button", onclick }, label);
}

function go(route, changes) {
  location.hash = withQuery(route.path, { ...route.query, after: null, ...changes });
}

/** A filter that lives in the address. An option is a value, or a value and its text. */
function choice(route, name, anything, options) {
  const pairs = [["", anything], ...options.map((option) => (Array.isArray(option) ? option : [option, option]))];
  const option = ([value, text]) =>
    h("option", { value, selected: `${value}` === (route.query[name] ?? "") && "" }, text);
  return h(
    "select",
    { "aria-label": name, onchange: (event) => go(route, { [name]: event.target.value }) },
    pairs.map(option),
  );
}

/** The page of a list that the address asks for. One more item is read, to know whether a page follows. */
async function listPage(path, route, filters, most = Infinity) {
  const wanted = Math.min(PAGE_ROWS + 1, most);
  const { items } = wanted ? await list(path, { ...filters, after: route.query.after }, wanted) : { items: [] };
  return { rows: items.slice(0, PAGE_ROWS), links: pager(route, items[PAGE_ROWS] && items[PAGE_ROWS - 1].id) };
}

/** The same of a list that is sorted here. */
function sortedPage(items, route) {
  const end = (Number(route.query.after) || 0) + PAGE_ROWS;
  return { rows: items.slice(end - PAGE_ROWS, end), links: pager(route, items.length > end ? end : null) };
}

function pager(route, next) {
  const first = route.query.after && link(route.path, { ...route.query, after: null }, "« First page");
  return h(
    "div.row",
    first,
    next != null && h("span.end", link(route.path, { ...route.query, after: next }, "Next page »")),
  );
}

const notice = (word, tone, ...text) => h("li", badge(word, tone), h("span", text));
/** With no items it leaves an empty place, so that what follows is not built anew when the first one comes. */
const notices = (title, items) => h("div", present(items).length > 0 && card(title, h("ul.notices", items)));
const lostHosts = (status) =>
  status.hosts_up < status.hosts &&
  notice("hosts", "warn", link("/hosts", {}, `${status.hosts - status.hosts_up} of ${status.hosts} are not up`));

function reasons(explanation, withApp) {
  return explanation.waiting.toSorted((a, b) => a.passes_by_itself - b.passes_by_itself || b.tasks - a.tasks).map(
    ({ app_id, module, tasks, hosts, text, reason, passes_by_itself }) => {
      const isBlocked = ["upstream", "group", "empty_gather", "more_input"].some((kind) => reason[kind]);
      const status = reason.overdue ? "running" : isBlocked ? "blocked" : "ready";
      const [word, tone] = reason.overdue
        ? ["overdue", "bad"]
        : explanation.stalled.includes(app_id)
        ? ["stalled", "bad"]
        : passes_by_itself
        ? ["waiting", "plain"]
        : ["held", "warn"];
      const subject = [tasks > 0 && counted(tasks, "task"), module && `of ${module}`, withApp && `in app ${app_id}`]
        .filter(Boolean).join(" ");
      const places = hosts.length > 0 &&
        faint(` (${hosts.slice(0, 8).join(", ")}${hosts.length > 8 ? ` and ${hosts.length - 8} more` : ""})`);
      return notice(
        word,
        tone,
        subject &&
          [
            link(`/apps/${app_id}${withApp ? "" : "/tasks"}`, withApp ? {} : { module, status }, subject),
            ": ",
          ],
        prose(text),
        places,
      );
    },
  );
}

function eventTable(events, withApp) {
  return table(
    [
      ["Time", (event) => when(event.time)],
      [
        "Level",
        (event) =>
          badge(excerpt(event.level, 20), /^(error|fatal|warn|warning)$/i.test(event.level) ? event.level : "plain"),
      ],
      ["Tag", (event) => excerpt(event.tag, 40)],
      ...(withApp ? [["App", (event) => event.app_id && link(`/apps/${event.app_id}`, {}, event.app_id)]] : []),
      ["Task", (event) => event.task_id && taskLink(event.task_id), "wide"],
      ["Code", (event) => event.code, "wide"],
      ["Text", (event) => excerpt([event.text, event.json].filter(Boolean).join(" "), 1000), "text"],
    ],
    events,
    "No events.",
  );
}
