//! Every stated limit. Input past one is refused with a message that names it.

/// Linux passes at most 128 KiB in one argument, and a body travels as one.
pub const BODY_BYTES: usize = 120 << 10;
/// A task's headers as JSON. They also travel as one argument, with the engine's own added.
pub const HEADERS_BYTES: usize = 120 << 10;
/// The names and values of a task's fields, which each become a variable.
pub const FIELDS_BYTES: usize = 120 << 10;
/// The fields of one `by`.
pub const GATHER_FIELDS: usize = 32;
/// The tasks of one `--after`.
pub const TASKS_AWAITED: usize = 10_000;
pub const GRAPH_TASKS: usize = 10_000_000;
pub const GRAPH_BYTES: u64 = 2 << 30;
/// The `seconds` of a graph's line.
pub const ESTIMATED_SECONDS: f64 = 1e8;
/// The parents that a task's record lists.
pub const PARENTS_SHOWN: usize = 100;
pub const TASK_LINE_BYTES: usize = 256 << 10;
/// Follow-on tasks of one attempt, which are added all or none.
pub const EMITS_PER_ATTEMPT: usize = 1_000_000;
pub const EMIT_BYTES_PER_ATTEMPT: usize = 128 << 20;
/// Paths in one attempt's `removed-files.txt`.
pub const REMOVALS_PER_ATTEMPT: usize = 1_000_000;
pub const REMOVAL_BYTES_PER_ATTEMPT: usize = 64 << 20;
/// Timestamps, input files or output files that an attempt's record lists, and the size of all three together.
pub const LISTED_ITEMS: usize = 10_000;
pub const LISTED_BYTES: usize = 4 << 20;
/// A line of those lists, or of `removed-files.txt`.
pub const RECORD_LINE_BYTES: u64 = 16 << 10;
/// `task-exec.json`, `task-exec.yaml` or `extra-attrs.yaml`.
pub const RECORD_MAP_BYTES: usize = 1 << 20;
/// Standard output of one task, where it is kept whole.
pub const WHOLE_OUTPUT_BYTES: u64 = 256 << 20;
/// The `result` of a resident script's answer, as JSON.
pub const RESULT_BYTES: usize = 64 << 20;
/// A pickled function, set of arguments or result of the Python `Executor`.
pub const BLOB_BYTES: u64 = 2 << 30;
/// The largest `output_text_size`.
pub const OUTPUT_TEXT_BYTES: usize = 16 << 20;
pub const APP_FILE_BYTES: usize = 4 << 20;
pub const MODULES_PER_APP: usize = 1_000;
/// The tasks of one `for_each`, which `run` holds in memory to check them.
pub const FOR_EACH_TASKS: usize = 2_000_000;
/// The rows of a `for_each` beside `from` or `gather`, which travel with the app.
pub const MULTIPLYING_ROWS: usize = 100_000;
/// The items of one `inputs` or `outputs`.
pub const DECLARED_PATHS: usize = 1_000;
/// An input, or an output as an absolute path. It fits an entry of PostgreSQL's indexes.
pub const PATH_BYTES: usize = 2 << 10;
/// A larger file is compared by its size and modification time.
pub const COMPARED_FILE_BYTES: u64 = 64 << 20;
/// What is kept of one success for reuse, which is mostly its standard output and follow-on tasks.
pub const REUSE_RECORD_BYTES: usize = 16 << 20;
pub const SLOTS_PER_RULE: u32 = 4_096;
pub const REPLICAS: u32 = 100_000;
pub const GANG_MEMBERS: u32 = 10_000;
/// Names in one `slot_req`, `require`, `prefer`, `avoid` or quota.
pub const NAMES_PER_REQUEST: usize = 64;
/// The names and amounts of one task's `slot_req.NAME` headers. They are part of an entry of the ready queues' index.
pub const TASK_REQUEST_BYTES: usize = 128;
pub const TASK_BATCH_SIZE: u32 = 10_000;
pub const REGEX_BYTES: usize = 4 << 10;
/// Memory that one compiled regex may take.
pub const REGEX_COMPILED_BYTES: usize = 4 << 20;
/// A semaphore, variable, global or queue name.
pub const NAME_BYTES: usize = 1 << 10;
/// How much of a task's `sort_tag` and group decides its order. With a name, it fits an entry of PostgreSQL's indexes.
pub const SORT_KEY_BYTES: usize = 1_500;
/// A variable, global or queue value, or an event's text.
pub const VALUE_BYTES: usize = 1 << 20;
/// Semaphores of one `semaphore create`, which are created all or none.
pub const SEMAPHORES_PER_REQUEST: usize = 1_000_000;
/// Those that one `increment-n` names. They change in one turn of the engine.
pub const SEMAPHORES_PER_ADD: usize = 10_000;
/// `queue pull --count` and `queue peek --count`.
pub const QUEUE_VALUES_PER_CALL: u32 = 1_000;
/// The names and values of the variables or globals that one request reads.
pub const LISTED_VALUES_BYTES: usize = 32 << 20;
/// A code directory as shipped to a host that lacks it.
pub const CODE_BYTES: u64 = 1 << 30;
/// One message on any connection, once the peer has been admitted.
pub const FRAME_BYTES: usize = 256 << 20;
/// One message from the holder of a `read-only` or `remote` token, who has no need of more.
pub const NARROW_FRAME_BYTES: usize = 4 << 20;
/// How long `teardown.sh` may run, unless `task_max_seconds` is longer.
pub const TEARDOWN_SECONDS: u64 = 600;
/// An `on_end` command is killed after this long.
pub const ON_END_SECONDS: u64 = 3_600;
/// A task that was running at this many host or runner losses fails.
pub const LOSSES_PER_TASK: u32 = 5;
/// Failed vtasks per app that keep their `VTASK_DIR`. The oldest go first.
pub const FAILED_VTASK_DIRS: usize = 16;
/// A vtask that has found this many hosts sick stays where it is, so that it cannot go round for ever.
pub const EVACUATIONS_PER_VTASK: u32 = 5;
/// A planned end is no loss, but a vtask that is longer than any allocation must not use them up for ever.
pub const PLANNED_ENDS_PER_VTASK: u32 = 20;
/// A backend's `max_nodes`.
pub const BACKEND_NODES: u32 = 10_000;
pub const HTTP_BODY_BYTES: usize = 16 << 20;
/// Those of one request are planned together, in memory.
pub const HTTP_TASKS: usize = 100_000;
/// A request's line and headers.
pub const HTTP_HEAD_BYTES: usize = 64 << 10;
pub const HTTP_CONNECTIONS: usize = 512;
/// Exports, backups and other answers of over 64 KiB that clients have yet to read.
pub const HTTP_LONG_ANSWERS: usize = 32;
pub const HTTP_PAGE_ITEMS: u32 = 1_000;
/// Apps that have series of their own in `/metrics`: those with unfinished tasks first, then the newest.
pub const APPS_IN_METRICS: usize = 100;

/// Compiles a user's regex within the limits.
pub fn regex(pattern: &str) -> Result<regex::bytes::Regex, String> {
    if pattern.len() > REGEX_BYTES {
        return Err(format!("a regex of {} bytes is past the limit of {REGEX_BYTES}", pattern.len()));
    }
    regex::bytes::RegexBuilder::new(pattern).size_limit(REGEX_COMPILED_BYTES).build().map_err(|error| error.to_string())
}
