-- Small entities that the engine keeps in memory, as JSON.
CREATE TABLE documents (
    kind TEXT NOT NULL,
    key TEXT NOT NULL,
    value TEXT NOT NULL,
    PRIMARY KEY (kind, key)
) WITHOUT ROWID;

CREATE TABLE modules (
    id INTEGER PRIMARY KEY,
    app INTEGER NOT NULL,
    name TEXT NOT NULL
);

-- `state` is the number of a TaskState: 0 succeeded, 1 ready, 4 failed, 5 cancelled.
CREATE TABLE tasks (
    id INTEGER PRIMARY KEY,
    app INTEGER NOT NULL,
    module INTEGER NOT NULL,
    identity INTEGER,
    created INTEGER NOT NULL,
    state INTEGER NOT NULL,
    lane TEXT NOT NULL,
    sort_key BLOB NOT NULL,
    vtask INTEGER,
    due INTEGER,
    attempts INTEGER NOT NULL,
    attempt INTEGER,
    code INTEGER,
    cause TEXT,
    host TEXT,
    extra TEXT,
    headers TEXT,
    body BLOB NOT NULL
);
CREATE INDEX tasks_by_app ON tasks (app, id);
-- The ready queues. Succeeded tasks leave this index, so it does not grow with history.
CREATE INDEX tasks_by_state ON tasks (module, state, lane, sort_key, id) WHERE state <> 0;
CREATE INDEX tasks_failed ON tasks (app, id) WHERE state = 4;
CREATE INDEX tasks_by_vtask ON tasks (vtask, id) WHERE vtask IS NOT NULL;
CREATE INDEX tasks_by_due ON tasks (due) WHERE due IS NOT NULL;

-- Hashes of identities, in sorted runs: see identities.rs. A run is named by the last task id that it covers.
CREATE TABLE identity_runs (
    module INTEGER NOT NULL,
    run INTEGER NOT NULL,
    app INTEGER NOT NULL,
    buckets INTEGER NOT NULL,
    filter BLOB NOT NULL,
    PRIMARY KEY (module, run)
);
CREATE TABLE identity_buckets (
    module INTEGER NOT NULL,
    run INTEGER NOT NULL,
    bucket INTEGER NOT NULL,
    app INTEGER NOT NULL,
    entries BLOB NOT NULL,
    PRIMARY KEY (module, run, bucket)
);
CREATE INDEX identity_buckets_by_app ON identity_buckets (app);
CREATE TABLE identities_sealed (task INTEGER NOT NULL);
INSERT INTO identities_sealed VALUES (0);

-- `seq` is the order in which attempts ended. One row of app 0 keeps the numbers of deleted ones from being given again.
CREATE TABLE attempts (
    seq INTEGER PRIMARY KEY,
    id INTEGER NOT NULL,
    app INTEGER NOT NULL,
    module INTEGER NOT NULL,
    source TEXT,
    task INTEGER NOT NULL,
    number INTEGER NOT NULL,
    host TEXT NOT NULL,
    slot INTEGER NOT NULL,
    code INTEGER NOT NULL,
    cause TEXT NOT NULL,
    waiting_since INTEGER NOT NULL,
    dispatched INTEGER NOT NULL,
    started INTEGER,
    recorded INTEGER NOT NULL,
    duration_us INTEGER NOT NULL,
    cpu_us INTEGER NOT NULL,
    peak_memory_kb INTEGER NOT NULL,
    stdout_chunks INTEGER NOT NULL,
    details TEXT,
    stdout BLOB NOT NULL,
    stderr BLOB NOT NULL
);
CREATE INDEX attempts_by_app ON attempts (app, seq);
CREATE INDEX attempts_by_task ON attempts (task, seq);

-- Sums over an app's attempts up to some `seq`, as JSON.
CREATE TABLE summaries (
    app INTEGER PRIMARY KEY,
    record TEXT NOT NULL
);

CREATE TABLE output_chunks (
    app INTEGER NOT NULL,
    attempt INTEGER NOT NULL,
    number INTEGER NOT NULL,
    bytes BLOB NOT NULL,
    PRIMARY KEY (attempt, number)
);
CREATE INDEX output_chunks_by_app ON output_chunks (app);

CREATE TABLE vtasks (
    id INTEGER PRIMARY KEY,
    app INTEGER NOT NULL,
    status TEXT NOT NULL,
    record TEXT NOT NULL
);
CREATE INDEX vtasks_by_app ON vtasks (app, id);
CREATE INDEX vtasks_by_status ON vtasks (app, status, id);

-- An app or vtask of 0 is none, so globals are the variables of app 0.
CREATE TABLE semaphores (
    app INTEGER NOT NULL,
    vtask INTEGER NOT NULL,
    name TEXT NOT NULL,
    value INTEGER NOT NULL,
    serial INTEGER NOT NULL DEFAULT 0,
    PRIMARY KEY (app, vtask, name)
) WITHOUT ROWID;

CREATE TABLE variables (
    app INTEGER NOT NULL,
    vtask INTEGER NOT NULL,
    name TEXT NOT NULL,
    value TEXT NOT NULL,
    PRIMARY KEY (app, vtask, name)
);

CREATE TABLE queue_items (
    seq INTEGER PRIMARY KEY,
    queue TEXT NOT NULL,
    priority REAL NOT NULL,
    value TEXT NOT NULL
);
CREATE INDEX queue_items_in_order ON queue_items (queue, priority DESC, seq);

-- Tasks on their way to other servers.
CREATE TABLE outbox (
    app INTEGER NOT NULL,
    server TEXT NOT NULL,
    number INTEGER NOT NULL,
    task BLOB NOT NULL,
    PRIMARY KEY (app, server, number)
);

-- Immediate calls of tasks that may run again.
CREATE TABLE calls (
    app INTEGER NOT NULL,
    task INTEGER NOT NULL,
    digest BLOB NOT NULL,
    occurrence INTEGER NOT NULL,
    record TEXT NOT NULL,
    PRIMARY KEY (app, task, digest, occurrence)
) WITHOUT ROWID;

-- Answers to recent changes, by request id.
CREATE TABLE answers (
    generation INTEGER NOT NULL,
    id BLOB NOT NULL,
    reply TEXT NOT NULL,
    PRIMARY KEY (generation, id)
) WITHOUT ROWID;

CREATE TABLE events (
    id INTEGER PRIMARY KEY,
    time INTEGER NOT NULL,
    app INTEGER,
    task INTEGER,
    slot INTEGER,
    tag TEXT NOT NULL,
    level TEXT NOT NULL,
    code INTEGER,
    text TEXT NOT NULL,
    json TEXT
);
CREATE INDEX events_by_app ON events (app, id);

-- The tables below are new in format 2. The migration from format 1 runs all that follows this line.

-- Ranges of tasks that are queued in a slot, though their rows say that they are ready: see leases.rs.
CREATE TABLE leases (
    last_task INTEGER PRIMARY KEY,
    first_task INTEGER NOT NULL,
    first_attempt INTEGER NOT NULL,
    module INTEGER NOT NULL,
    host TEXT NOT NULL,
    lease TEXT NOT NULL
);

-- Dependencies between tasks: see the engine's state/lineage.rs.
CREATE TABLE graph_lists (
    app INTEGER NOT NULL,
    list BLOB NOT NULL,
    task INTEGER NOT NULL,
    PRIMARY KEY (app, list, task)
) WITHOUT ROWID;

CREATE TABLE graph_records (
    app INTEGER NOT NULL,
    node BLOB NOT NULL,
    record TEXT NOT NULL,
    PRIMARY KEY (app, node)
) WITHOUT ROWID;

-- Declared outputs, by their full paths. They belong to no app: `app` and `task` only say who last had one.
CREATE TABLE outputs (
    path TEXT NOT NULL PRIMARY KEY,
    app INTEGER NOT NULL,
    task INTEGER NOT NULL,
    dir TEXT NOT NULL,
    handed_out INTEGER,
    success BLOB
);

-- What attempts ran, from `first_attempt` until the next such row. Slot 0 has the module's command, directory and
-- commit, and any other slot its container's image.
CREATE TABLE provenance (
    app INTEGER NOT NULL,
    slot INTEGER NOT NULL,
    module INTEGER NOT NULL,
    first_attempt INTEGER NOT NULL,
    record TEXT NOT NULL,
    PRIMARY KEY (app, slot, module, first_attempt)
);
