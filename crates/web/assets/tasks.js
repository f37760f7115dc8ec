// Tasks, their attempts and output, and vtasks.

const TASK_STATUSES = ["failed", "running", "queued", "ready", "blocked", "initial", "succeeded", "cancelled"];
const LIVE_CHARACTERS = 200_000;

const isOpen = (task) => !["succeeded", "failed", "cancelled"].includes(task.status);
const outcome = ({ cause, code }) => (cause === "exit" ? `exit ${code}` : `${cause.replaceAll("_", " ")} (${code})`);

const fieldText = (fields) => Object.entries(fields).map((pair) => pair.join("=")).join(" ");

function taskAction(task, noun = "") {
  const path = `/tasks/${task.id}`;
  if (isOpen(task)) {
    return action(`Cancel${noun || " task"}`, `${path}/cancel`, {
      warning: `Cancel task ${task.id}, and end its processes?`,
    });
  }
  return task.status !== "succeeded" && action(`Retry${noun}`, `${path}/retry`);
}

function taskTable(tasks) {
  const columns = [
    ["ID", (task) => taskLink(task.id)],
    ["Module", (task) => task.module, "wide"],
    ["Status", (task) => badge(task.status)],
    ["Body", (task) => [excerpt(task.body), fieldText(task.fields) && h("div", faint(excerpt(fieldText(task.fields))))], "text"],
    ["Outcome", (task) => task.cause && outcome(task), "wide"],
    ["Attempts", (task) => task.attempts, "number wide"],
    ["Host", (task) => task.host, "wide"],
    ["Created", (task) => when(task.created), "wide"],
    ["", (task) => !isOpen(task) && taskAction(task), "number"],
  ];
  return table(columns, tasks, "No task matches.");
}

function openById() {
  function onsubmit(event) {
    event.preventDefault();
    location.hash = `/tasks/${event.target.elements.task.value}`;
  }
  return h(
    "form.end",
    { onsubmit },
    h("input", {
      name: "task",
      placeholder: "Task ID",
      "aria-label": "Open the task with this ID",
      inputmode: "numeric",
      pattern: "\\d+",
      required: "",
    }),
  );
}

/** The search starts at Enter, or when the box is left. */
function searchBox(route, name, placeholder, label, pattern) {
  const onchange = ({ target }) => target.reportValidity() && go(route, { [name]: target.value });
  const value = route.query[name] ?? "";
  return h("input", { "data-key": value, type: "search", value, placeholder, pattern, title: label, "aria-label": label, onchange });
}

async function tasksTab(app, route, explanation) {
  const { module, status, host, body: pattern, field } = route.query;
  const body = { module, status, host, body: pattern || undefined, field: field || undefined };
  const [modules, clusters] = await Promise.all([get(`/apps/${app.id}/modules`), get("/clusters")]);
  const counts = modules.find(({ name }) => name === module)?.tasks ?? app.tasks;
  // The counts spare a search through all tasks for what is not there.
  const most = status ? counts[status] : total(counts);
  const { rows, links } = await listPage(`/apps/${app.id}/tasks`, route, body, most);
  const controls = [
    choice(route, "module", "All modules", app.modules),
    choice(
      route,
      "status",
      `Any status (${number(total(counts))})`,
      TASK_STATUSES.map((word) => [word, `${word} (${number(counts[word])})`]),
    ),
    choice(route, "host", "All hosts", [...new Set(clusters.flatMap((cluster) => cluster.hosts).concat(host ?? []))]),
    searchBox(route, "body", "Body", "Only tasks with this body, in which * stands for any text"),
    searchBox(route, "field", "field=value", "Only tasks with this field, as in sample=s1", ".+=.*"),
    rows.length > 0 && status && !isOpen({ status }) && status !== "succeeded" &&
    action("Retry these", `/apps/${app.id}/tasks/retry`, { body }),
    rows.length > 0 && status && isOpen({ status }) &&
    action("Cancel these", `/apps/${app.id}/tasks/cancel`, {
      body,
      warning: "Cancel every task that matches the filters, on all pages?",
    }),
    openById(),
  ];
  const why = {
    ...explanation,
    waiting: explanation.waiting.filter((reason) => !module || !reason.module || reason.module === module),
  };
  return [
    notices("Why they wait", ["ready", "blocked", "initial"].includes(status) ? reasons(why) : []),
    card("", h("div.row.controls", controls), taskTable(rows), links),
  ];
}

const output = (title, text, kind) =>
  text !== "" && text != null && [h("h3", title), h("pre", { tabindex: 0, class: kind }, text)];

function attemptCard(record) {
  const { started, timestamps } = record;
  const offset = (shown) => duration(Math.max(timeOf(shown) - timeOf(started), 0) / 1000);
  return h(
    "section.card",
    { "data-key": record.id },
    h("h2", `Attempt ${record.attempt} `, badge(outcome(record), record.code ? "bad" : "good")),
    record.message && h("p.toned.bad", record.message),
    facts([
      ["Host", `${record.host}${record.machine ? ` (${record.machine})` : ""}, slot ${record.slot}`],
      ["Dispatched", when(record.dispatched)],
      ["Started", started && when(started)],
      ["Ran for", started && duration(record.seconds)],
      ["CPU time", started && duration(record.cpu_seconds)],
      ["Peak memory", record.peak_memory_kb > 0 && size(record.peak_memory_kb * 1024)],
      ["Read", record.input_bytes > 0 && size(record.input_bytes)],
      ["Written", record.output_bytes > 0 && size(record.output_bytes)],
      ["Parent task", record.parent_task_id && taskLink(record.parent_task_id)],
    ]),
    output("Command", record.command),
    output(
      "Where it ran",
      ["directory", "image", "image_digest", "commit", "log"].filter((name) => record[name])
        .map((name) => `${name.replace("_", " ")}: ${record[name]}`).join("\n"),
    ),
    output("Standard error", printed(record.stderr)),
    output("Standard output", printed(record.stdout)),
    record.stdout_chunks > 0 &&
      h(
        "p.faint",
        "Standard output is too long to show here. ",
        download("Download it", `/tasks/${record.task_id}/stdout?attempt=${record.attempt}`, `${record.task_id}.out`),
      ),
    output(
      "The script's timestamps",
      timestamps.map(([time, label]) => `${`+${offset(time)}`.padEnd(11)} ${label}`).join("\n"),
    ),
    output("Files read", record.input_files.join("\n")),
    output("Files written", record.output_files.join("\n")),
    output("Custom text", record.custom_text),
    output("Attributes", record.extra_attrs),
    output("Notes", record.notes.join("\n")),
  );
}

/** What the attempt that is being watched has printed so far. */
let live = {};

async function liveCard(task) {
  const piece = await get(`/tasks/${task.id}/output`, live.cursor).catch(() => null);
  if (piece) {
    if (piece.attempt_id !== live.cursor?.attempt_id) {
      live = { task: task.id, cursor: { attempt_id: piece.attempt_id, stdout: 0, stderr: 0 }, stdout: "", stderr: "" };
    }
    for (const stream of ["stdout", "stderr"].filter((name) => piece[name].next > live.cursor[name])) {
      const { text, skipped, next } = piece[stream];
      live[stream] = (live[stream] + (skipped ? `\n[... ${size(skipped)} cut ...]\n` : "") + text).slice(
        -LIVE_CHARACTERS,
      );
      live.cursor[stream] = next;
    }
  }
  const { stdout = "", stderr = "" } = live.task === task.id ? live : {};
  const streams = stdout || stderr
    ? [output("Standard output", printed(stdout), "live"), output("Standard error", printed(stderr), "live")]
    : empty("It has printed nothing yet.");
  return h(
    "section.card",
    { "data-key": "live" },
    h("h2", `Attempt ${task.attempts} `, badge("live", "running")),
    streams,
  );
}

async function taskPage(route, id) {
  const task = await get(`/tasks/${id}`);
  const isRunning = task.status === "running";
  const [app, events, explanation, running] = await Promise.all([
    get(`/apps/${task.app_id}`),
    get("/events", { app: task.app_id, task: id }),
    isOpen(task) && !isRunning && get("/explain", { task: id }),
    isRunning && liveCard(task),
  ]);
  route.isLive = isRunning;
  const tasks = `/apps/${app.id}/tasks`;
  return [
    heading(`Task ${id}`, badge(task.status), taskAction(task, " task"), [
      link("/", {}, "Apps"),
      link(`/apps/${app.id}`, {}, excerpt(app.name, 60)),
      link(tasks, {}, "Tasks"),
    ]),
    card(
      "",
      facts([
        ["Module", link(tasks, { module: task.module }, task.module)],
        ["Created", when(task.created)],
        ["Host", task.host],
        ["Attempts", task.attempts],
        ["Parents", task.parents.length > 0 && spaced(task.parents.map(taskLink))],
        ["Vtask", task.vtask_id && link(`/vtasks/${task.vtask_id}`, {}, task.vtask_id)],
      ]),
      output("Body", task.body),
      output("Fields", Object.entries(task.fields).map((pair) => pair.join(": ")).join("\n")),
      output("Headers", Object.entries(task.headers).map((pair) => pair.join(": ")).join("\n")),
    ),
    explanation &&
    notices("Why it waits", [
      reasons(explanation),
      explanation.note && notice("note", "plain", prose(explanation.note)),
    ]),
    running,
    task.records.toReversed().slice(0, 20).map(attemptCard),
    events.items.length > 0 && card("Events", eventTable(events.items)),
  ];
}

function vtaskAction({ id, status }) {
  if (status === "failed") return action("Retry", `/vtasks/${id}/retry`);
  return ["running", "waiting"].includes(status) &&
    action("Fail", `/vtasks/${id}/fail`, { warning: `Fail vtask ${id}, and stop its tasks?` });
}

async function vtasksTab(app, route, explanation) {
  const page = await listPage(`/apps/${app.id}/vtasks`, route, { status: route.query.status });
  const columns = [
    ["ID", (vtask) => link(`/vtasks/${vtask.id}`, {}, vtask.id)],
    ["Status", (vtask) => badge(vtask.status)],
    ["Body", (vtask) => excerpt(vtask.body), "text"],
    ["Hosts", (vtask) => vtask.host ?? vtask.hosts.join(", "), "wide"],
    ["Open tasks", (vtask) => vtask.open_tasks, "number wide"],
    ["Restarts", (vtask) => vtask.restarts, "number wide"],
    ["Reason", (vtask) => vtask.reason && excerpt(vtask.reason), "words wide"],
    ["", vtaskAction, "number"],
  ];
  const statuses = choice(route, "status", "Any status", ["running", "waiting", "failed", "succeeded", "cancelled"]);
  const none = route.query.status
    ? "No vtask matches."
    : prose("No vtasks. A task of a module with `vtask_role: head` starts one.");
  const permits = explanation.waiting.filter((reason) => reason.text.includes("vtask"));
  return [
    notices("Why more do not start", reasons({ ...explanation, waiting: permits })),
    card("", h("div.row.controls", statuses), table(columns, page.rows, none), page.links),
  ];
}

async function vtaskPage(route, id) {
  const vtask = await get(`/vtasks/${id}`);
  const path = `/apps/${vtask.app_id}`;
  const [app, page] = await Promise.all([get(path), listPage(`${path}/tasks`, route, { vtask: id })]);
  return [
    heading(`Vtask ${id}`, badge(vtask.status), vtaskAction(vtask), [
      link("/", {}, "Apps"),
      link(path, {}, excerpt(app.name, 60)),
      link(`${path}/vtasks`, {}, "Vtasks"),
    ]),
    card(
      "",
      facts([
        ["Created", when(vtask.created)],
        ["Hosts", vtask.host ?? (vtask.hosts.join(", ") || null)],
        ["Permit", vtask.semaphore],
        ["Restarts", vtask.restarts],
        ["Reason", vtask.reason],
      ]),
      output("Body", vtask.body),
    ),
    card("Tasks", taskTable(page.rows), page.links),
  ];
}
