// The list of apps, and one app with its tabs.

/** The graph of more would push what is wrong off the screen. */
const FEW_MODULES = 10;

const hasEnded = (app) => app.status === "FINISHED" || app.status === "CANCELLED";
const isActive = (app) => !hasEnded(app) && total(app.tasks) > ended(app.tasks);
const amounts = (resources) => Object.entries(resources).map((pair) => pair.join(" ")).join(", ");
const needsRecovery = (slot) => slot.status === "ERROR" || /^quarantine/.test(slot.reason);

/** An app stays RUNNING when it has nothing to do, and also when it is stuck. */
const appBadges = (app) => [badge(app.status), badge(app.outcome)];

const failedCount = ({ id, tasks }) =>
  tasks.failed ? link(`/apps/${id}/tasks`, { status: "failed" }, h("span.toned.bad", number(tasks.failed))) : "0";

async function appsPage(route) {
  const [{ items }, status, explanation] = await Promise.all([list("/apps"), get("/status"), get("/explain")]);
  const apps = items.toSorted((a, b) => isActive(b) - isActive(a) || b.id - a.id);
  const page = sortedPage(apps, route);
  const { tasks } = status;
  const columns = [
    ["ID", (app) => app.id, "wide"],
    ["Name", (app) => link(`/apps/${app.id}`, {}, excerpt(app.name, 60)), "words"],
    ["Status", (app) => badge(app.status), "wide"],
    ["Outcome", (app) => badge(app.outcome)],
    ["Progress", (app) => progress(app.tasks)],
    ["Done", (app) => [number(app.tasks.succeeded), faint(` of ${number(total(app.tasks))}`)], "number wide"],
    ["Running", (app) => number(app.tasks.running), "number wide"],
    ["Failed", failedCount, "number"],
    ["Size", (app) => app.size_bytes > 0 && size(app.size_bytes), "number wide"],
    ["Created", (app) => when(app.created), "number wide"],
  ];
  return [
    heading("Apps"),
    h(
      "div.tiles",
      tile("Running", number(tasks.running), h("small", `on ${counted(status.slots_on, "slot")}`)),
      tile("Waiting", number(waiting(tasks)), h("small", `in ${counted(apps.filter(isActive).length, "active app")}`)),
      tile("Succeeded", number(tasks.succeeded), h("small", `${number(tasks.failed)} failed`)),
      tile(
        "Hosts up",
        link("/hosts", {}, `${status.hosts_up} of ${status.hosts}`),
        h("small", `scalebox ${status.server.version}`),
      ),
    ),
    notices("Needs attention", [
      status.server.unwritable && notice("read-only", "bad", status.server.unwritable),
      lostHosts(status),
      reasons({
        ...explanation,
        waiting: explanation.waiting.filter((reason) => explanation.stalled.includes(reason.app_id)).slice(0, 10),
      }, true),
    ]),
    card("", table(columns, page.rows, prose("No apps yet. Try `seq 100 | scalebox run -- sleep 1`.")), page.links),
  ];
}

function appActions(app) {
  const path = `/apps/${app.id}`;
  const name = `app ${app.id} (${excerpt(app.name, 60)})`;
  // An idle app may be a service, or get tasks from a schedule or a pipe, so it can be paused and cancelled too.
  return [
    app.tasks.failed > 0 && !hasEnded(app) &&
    action("Retry failed", `${path}/tasks/retry`, { body: { status: "failed" } }),
    app.status === "RUNNING" && action("Pause", `${path}/pause`),
    !hasEnded(app) && (app.status !== "RUNNING" || app.problems.length + app.tasks.initial > 0) &&
    action("Resume", `${path}/resume`),
    !hasEnded(app) &&
    action("Cancel app", `${path}/cancel`, {
      warning: `End ${name}, and cancel all its unfinished tasks? This cannot be undone.`,
    }),
    !isActive(app) &&
    action("Delete app", path, {
      method: "DELETE",
      warning: `Delete ${name}, with all its records and output?`,
      then: "/",
    }),
  ];
}

async function appPage(route, id, tab = "") {
  const tabs = {
    "": overviewTab,
    timeline: timelineTab,
    tasks: tasksTab,
    vtasks: vtasksTab,
    slots: slotsTab,
    events: eventsTab,
    report: reportTab,
  };
  const [app, explanation] = await Promise.all([get(`/apps/${id}`), get("/explain", { app: id })]);
  const title = (name) => (name ? name[0].toUpperCase() + name.slice(1) : "Overview");
  const tabLink = (name) =>
    h("a", { href: `#/apps/${id}${name && `/${name}`}`, "aria-current": name === tab && "page" }, title(name));
  const content = await tabs[tab](app, route, explanation);
  return [
    heading(excerpt(app.name), appBadges(app), appActions(app), [
      link("/", {}, "Apps"),
      `app ${id}`,
    ]),
    h("nav", { id: "tabs", "aria-label": "Views of the app" }, Object.keys(tabs).map(tabLink)),
    h("div", { "data-key": tab }, content),
  ];
}

function timeTile(app, report) {
  const left = report.seconds_left;
  if (left == null && isActive(app)) {
    const [stuck] = report.stuck_modules;
    const why = !report.tasks.running ? "nothing runs" : stuck ? `${stuck} cannot run` : "not known yet";
    return tile("Time left", "–", h("small", why));
  }
  if (left == null) {
    return tile("Ran for", report.seconds ? duration(report.seconds) : "–", h("small", "first start to last end"));
  }
  return tile(
    "Time left",
    duration(Math.ceil(left)),
    h("small", `ends about ${moment(new Date(Date.now() + left * 1000)).slice(0, -3)}`),
  );
}

function overviewTiles(app, report) {
  const { tasks } = report;
  const present = report.modules.reduce((sum, module) => sum + (module.present_per_second ?? 0), 0);
  const attempts = report.modules.reduce((sum, module) => sum + module.attempts, 0);
  const perSecond = isActive(app) ? present : report.seconds && attempts / report.seconds;
  const slowest = report.modules.find((module) => module.name === report.bottleneck);
  const whole = total(tasks) + report.tasks_to_come;
  const failedAttempts = report.modules.reduce((sum, module) => sum + module.failed_attempts, 0);
  return h(
    "div.tiles",
    tile(
      "Progress",
      whole ? `${Math.floor((100 * ended(tasks)) / whole)}%` : "–",
      progress(tasks, report.tasks_to_come),
      h("small", `${number(ended(tasks))} of ${report.tasks_to_come ? "about " : ""}${number(whole)}`),
    ),
    timeTile(app, report),
    tile(
      isActive(app) ? "Rate" : "Mean rate",
      perSecond ? rate(perSecond) : "–",
      h("small", `${number(tasks.running)} running, ${number(waiting(tasks))} waiting`),
    ),
    tile(
      "Bottleneck",
      slowest?.name ?? "–",
      slowest &&
        h(
          "small",
          { title: report.bottleneck_reason },
          slowest.attempts
            ? `${counted(slowest.slots_used, "slot")}, ${Math.round(100 * slowest.busy)}% busy`
            : "its first tasks still run",
        ),
    ),
    tile("Failed", failedCount(app), h("small", counted(failedAttempts, "failed attempt"))),
  );
}

function slotNotices(slots) {
  const alike = Map.groupBy(slots.filter((slot) => slot.status === "ERROR"), (slot) => `${slot.module} ${slot.reason}`);
  return [...alike.values()].slice(0, 10).map(([slot, ...others]) => {
    const subject = `${counted(others.length + 1, "slot")} of ${slot.module}${others.length ? "" : ` on ${slot.host}`}`;
    return notice("error", "bad", link(`/apps/${slot.app_id}/slots`, {}, subject), ": ", excerpt(slot.reason, 400));
  });
}

function sickHostNotices({ app_id, hosts }) {
  return hosts.filter((row) => row.concern).slice(0, 10).map(({ host, module, concern }) => {
    const tasks = link(`/apps/${app_id}/tasks`, { host, module }, `${host} in ${module}`);
    return notice("sick host", "bad", tasks, `: it ${concern}`);
  });
}

const linkNotices = (app) =>
  app.remotes.filter((remote) => remote.error && remote.outbox).map(({ cluster, outbox, error }) =>
    notice("link", "warn", `${counted(outbox, "task")} for ${cluster}: ${error}`)
  );

const exampleTask = ({ task_id, body, fields }) =>
  h("div", taskLink(task_id), " ", excerpt(body, 60), " ", faint(excerpt(fieldText(fields), 80)));

function whatRanCard({ ran }) {
  const columns = [
    ["Module", (version) => version.module],
    ["Command", (version) => excerpt(version.command ?? ""), "text"],
    ["Directory", (version) => version.directory, "words wide"],
    ["Image", ({ image, image_digests }) => [image, image_digests.map((digest) => h("div", faint(digest)))], "words wide"],
    ["Commit", (version) => version.commit, "words wide"],
  ];
  return ran.length > 0 && card("What ran", table(columns, ran.slice(0, PAGE_ROWS)));
}

async function overviewTab(app, route, explanation) {
  const [report, slots] = await Promise.all([
    get(`/apps/${app.id}/report`),
    get("/slots", { app: app.id, troubled: true }),
  ]);
  const modules = card("Modules", graph(report));
  const holds = notices("What holds it back", [
    app.problems.map((problem) => notice("problem", "bad", prose(problem))),
    slotNotices(slots.items),
    sickHostNotices(report),
    linkNotices(app),
    reasons(explanation),
  ]);
  const failures = [
    ["Attempts", (group) => h("span.toned.bad", number(group.attempts), h("span.narrow", " ×"))],
    ["Module", (group) => group.module],
    ["Cause", (group) => outcome(group)],
    ["Last words", (group) => excerpt(group.message) || faint("nothing on standard error"), "text"],
    ["Hosts", (group) => group.hosts.join(", "), "wide"],
    ["First tasks", (group) => group.tasks.slice(0, 4).map(exampleTask), "words"],
  ];
  const troubles = [
    holds,
    h("div", report.failures.length > 0 && card("Failures by cause", table(failures, report.failures.slice(0, 20)))),
  ];
  const areTroublesFirst = report.stall.length > 0 || report.modules.length > FEW_MODULES;
  return [
    overviewTiles(app, report),
    areTroublesFirst ? [troubles, modules] : [modules, troubles],
    app.result && card("Result", h("pre", app.result)),
    whatRanCard(report),
  ];
}

async function slotsTab(app, route) {
  const page = await listPage("/slots", route, { app: app.id });
  const hooks = (slot) => Object.entries(slot.hook_output).filter(([, output]) => output);
  const showHooks = (slot) =>
    ask(h("div", hooks(slot).map(([hook, output]) => [h("h3", hook), h("pre", printed(output))]), h("p")));
  const columns = [
    ["ID", (slot) => slot.id],
    ["Module", (slot) => slot.module],
    ["Host", (slot) => [slot.host, faint(` #${slot.seq}`)]],
    ["Status", (slot) => badge(slot.status)],
    ["Task", (slot) => slot.task && [taskLink(slot.task), slot.gang_rank !== null && faint(` member ${slot.gang_rank}`)], "wide"],
    ["Claim", (slot) => amounts(slot.resources), "wide"],
    ["Reason", (slot) => slot.reason && prose(excerpt(slot.reason, 600)), "words full"],
    [
      "",
      (slot) =>
        spaced([
          hooks(slot).length > 0 && h("button", { onclick: () => showHooks(slot) }, "Hook output"),
          needsRecovery(slot) && action("Recover", `/slots/${slot.id}/recover`),
        ]),
      "number",
    ],
  ];
  return card("", table(columns, page.rows, "The app has no slots now."), page.links);
}

const eventsTab = async (app) => card("", eventTable(await get("/events/latest", { app: app.id })));

/** The server's own page, which has escaped all text, shown as it is. */
async function reportTab(app) {
  const path = `/apps/${app.id}`;
  const page = new DOMParser().parseFromString(await (await look(`${path}/report.html`)).text(), "text/html");
  const attempts = (label, format, ending) =>
    download(label, `${path}/attempts?format=${format}`, `app-${app.id}.${ending}`);
  const buttons = [
    download("Report (HTML)", `${path}/report.html`, `app-${app.id}.html`),
    attempts("Trace for Perfetto", "trace", "trace.json"),
    attempts("Attempts (CSV)", "csv", "csv"),
    attempts("Attempts (JSON lines)", "jsonl", "jsonl"),
  ];
  return [card("", h("div.row", faint("Download"), buttons)), page.getElementById("report")];
}
