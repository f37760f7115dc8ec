//! Every setting: its spellings, its meaning and where its value goes. A test holds `docs/app-file.md` to this table.

use crate::app::AppDraft;
use crate::module::ModuleDraft;
use crate::needs;
use crate::report::Severity;
use crate::setting_values::{self as values, above_zero, choice};
use crate::settings::{Kind, Kind::*, Setting};
use scalebox_model::{AppStatus, check_resource_name, limits};

/// The spellings of the module key for slots, and of the cluster parameter for the data root.
pub(crate) const SLOTS: &[&str] = &["slots", "hosts"];
pub const DATA_ROOT: &[&str] = &["data_root", "base_data_dir"];

/// They tuned the original Scalebox's polling, caches and servers. Apps and modules may carry them, and they do nothing.
pub(crate) const NEEDLESS: &[&str] = &[
    "poll_interval_seconds",
    "sleep_interval_seconds",
    "max_idle_polls",
    "max_sleep_count",
    "default_sleep_count",
    "default_idle_polls",
    "heartbeat_seconds",
    "task_cache_expired_minutes",
    "task_dedup_cache_ttl_minutes",
    "task_global_timeout_scale",
    "repeatable",
    "local_ip_index",
    "max_sink_tasks",
    "slot_max_retries",
    "slot_start_batch_size",
    "timezone_mode",
    "grpc_server",
    "global_directories",
    "is_cluster_admin",
];

const MOST: u64 = u32::MAX as u64;

const fn setting<T>(names: &'static [&'static str], doc: &'static str, kind: Kind<T>) -> Setting<T> {
    Setting { names, doc, kind }
}

pub(crate) const APP_SETTINGS: &[Setting<AppDraft>] = &[
    setting(
        &["main_router"],
        "The module that takes start tasks, and follow-on tasks that name no module.",
        Custom(|reader, app, node| {
            app.spec.router = reader.string(node).inspect(|name| reader.check_module(Severity::Error, node.at, name));
        }),
    ),
    setting(
        &["initial_status"],
        "RUNNING (the default), or INITIAL or PAUSED, which wait for `app resume`.",
        Text(|app, text| {
            let statuses = [AppStatus::Running, AppStatus::Initial, AppStatus::Paused];
            choice(text, &statuses.map(|status| (status.word(), status))).map(|status| app.spec.initial_status = status)
        }),
    ),
    setting(
        &["start_task"],
        "Start tasks for the router, else the first module: a body, a list of bodies, or `FILE:name`.",
        Custom(|reader, app, node| app.start_tasks = values::start_tasks(reader, node)),
    ),
    setting(
        &["slot_group"],
        "A map from module to slot count, for hosts that join later and match none of its `slots`.",
        Custom(|reader, app, node| app.spec.slot_group = values::slot_group(reader, node)),
    ),
    setting(
        &["project"],
        "Whose quota it uses. Tasks may add tasks to other apps of the same project.",
        Custom(|reader, app, node| app.spec.project = reader.string(node)),
    ),
    setting(
        &["priority"],
        "The `priority` of the modules that name none; 0 by default.",
        Text(|app, text| needs::priority(text).map(|priority| app.priority = priority)),
    ),
    setting(
        &["activate"],
        "The `activate` of the modules that have none of their own, and no image.",
        Custom(|reader, app, node| app.activate = reader.string(node)),
    ),
    setting(
        &["on_end"],
        "A command, in the form of `run`, that runs on the server's host each time the app comes to rest.",
        Custom(|reader, app, node| app.spec.on_end = values::on_end(reader, node)),
    ),
    setting(
        &["keep_days"],
        "The records of tasks that succeeded more than this many days ago are deleted; 0, the default, keeps all.",
        Number(|app, days| app.spec.keep_days = above_zero(days)),
    ),
];

pub(crate) const MODULE_SETTINGS: &[Setting<ModuleDraft>] = &[
    // Code and tasks
    setting(
        &["code_path"],
        "The directory with `run.sh` and the other hooks, or `git+URL[@REF][#SUBDIR]`.",
        Custom(|reader, m, node| m.spec.launch.code = values::code(reader, node)),
    ),
    setting(
        &["start_task"],
        "Start tasks for this module: a body, a list of bodies, or `FILE:name` with task lines.",
        Custom(|reader, m, node| m.start_tasks = values::start_tasks(reader, node)),
    ),
    setting(
        &["initial_task_status"],
        "READY (the default), or INITIAL: new tasks wait for `app resume` or `task retry`.",
        Text(|m, text| {
            let statuses = [("READY", false), ("INITIAL", true), ("-1", false), ("-9", true)];
            choice(text, &statuses).map(|is_initial| m.spec.tasks_start_initial = is_initial)
        }),
    ),
    setting(&["task_id_in_headers"], "Yes adds the header `task_id`.", Flag(|m, on| m.spec.task_id_in_headers = on)),
    setting(
        &["task_batch_size"],
        "How many tasks a slot may claim at once.",
        Whole(1, limits::TASK_BATCH_SIZE as u64, |m, size| m.spec.slots.batch_size = Some(size as u32)),
    ),
    setting(
        &["batch_atomic"],
        "Yes makes one run handle the whole batch, listed in `batch-tasks.txt`.",
        Flag(|m, on| m.spec.launch.batch_atomic = on),
    ),
    setting(
        &["resident"],
        "Yes starts the script once per slot, and sends it tasks as JSON lines.",
        Flag(|m, on| m.spec.launch.resident = on.then_some(1)),
    ),
    setting(
        &["output_text_size"],
        "Bytes kept of each of stdout, stderr and the custom text; by default 65535, but all stdout with `run` or `resident`.",
        Whole(0, limits::OUTPUT_TEXT_BYTES as u64, |m, bytes| m.spec.launch.output.text_bytes = bytes as usize),
    ),
    setting(
        &["text_trunc_mode"],
        "Which part of a longer text is cut: HEAD, TAIL or MIDDLE (the default).",
        Text(|m, text| text.parse().map(|keep| m.spec.launch.output.keep = keep)),
    ),
    setting(
        &["log"],
        "A file that gets all that a task prints, such as `logs/{sample}.log`.",
        Custom(|reader, m, node| m.spec.launch.log = values::log(reader, node)),
    ),
    setting(
        &["activate"],
        "Shell text, such as `module load bwa`, that each slot sources once. Its tasks get the variables that this leaves.",
        Custom(|reader, m, node| m.spec.launch.activate = reader.string(node)),
    ),
    setting(&["visible"], "No leaves the module out of the progress display.", Flag(|m, on| m.spec.hidden = !on)),
    // Slots
    setting(
        &["slot_options"],
        "A list of the next seven names, each of which is then yes.",
        Custom(values::slot_options),
    ),
    setting(&["slot_on_head"], "Yes gives the module one slot on the head.", Flag(|m, on| m.on_head = on)),
    setting(
        &["tmpfs_workdir"],
        "Yes keeps a container's `WORK_DIR` in memory.",
        Flag(|m, on| m.spec.launch.options.tmpfs_workdir = on),
    ),
    setting(
        &["reserved_on_exit"],
        "Yes keeps the container and `WORK_DIR` of a slot that has ended.",
        Flag(|m, on| m.spec.launch.options.reserved_on_exit = on),
    ),
    setting(
        &["always_running"],
        "Yes keeps the slot up whatever `slot_timeout_minutes` says.",
        Flag(|m, on| m.spec.launch.options.always_running = on),
    ),
    setting(
        &["disable_local_mapping"],
        "Yes leaves `/local_data_root` out of the container.",
        Flag(|m, on| m.spec.launch.options.disable_local_mapping = on),
    ),
    setting(
        &["disable_data_mapping"],
        "Yes leaves `/cluster_data_root` out of the container.",
        Flag(|m, on| m.spec.launch.options.disable_data_mapping = on),
    ),
    setting(
        &["disable_tmp_mapping"],
        "Yes gives the container a `/tmp` and a `/dev/shm` of its own, not the host's.",
        Flag(|m, on| m.spec.launch.options.disable_tmp_mapping = on),
    ),
    setting(
        &["initial_slot_status"],
        "READY (the default), or OFF: a slot takes no task until `slot set-status` makes it READY.",
        Text(|m, text| choice(text, &[("READY", false), ("OFF", true)]).map(|is_off| m.spec.slots.start_off = is_off)),
    ),
    setting(
        &["skip_draining_host"],
        "Yes starts nothing of this module on a drained host, and lets the app's other modules go on there.",
        Flag(|m, on| m.spec.slots.skip_drained_hosts = on),
    ),
    setting(
        &["slot_max_tasks"],
        "The slot starts afresh after this many tasks; 0 is never.",
        Whole(0, MOST, |m, tasks| m.spec.slots.max_tasks = above_zero(tasks)),
    ),
    setting(
        &["slot_timeout_minutes"],
        "The slot's processes end once the app has been idle this long; 0 is never.",
        Number(|m, minutes| m.spec.slots.idle_seconds = above_zero(minutes * 60.0)),
    ),
    setting(
        &["slot_recoverable"],
        "Yes tries a slot in ERROR again, with back-off.",
        Flag(|m, on| m.spec.slots.recoverable = on),
    ),
    // Routing and order
    setting(
        &["task_dist_mode"],
        "DEFAULT, HOST-BOUND or SLOT-BOUND: how a task with no target finds its slot.",
        Text(|m, text| text.replace('_', "-").parse().map(|mode| m.spec.routing.mode = mode)),
    ),
    setting(
        &["pod_id"],
        "A HOST-BOUND task stays on its producer's host when both modules have the same value.",
        Custom(|reader, m, node| m.spec.routing.pod_id = reader.string(node)),
    ),
    setting(
        &["router_index"],
        "The slot of a SLOT-BOUND router that takes this module's tasks, from 0.",
        Whole(0, MOST, |m, index| m.spec.routing.router_index = Some(index as u32)),
    ),
    setting(
        &["group_regex", "key_group_regex"],
        "Tasks run in the order of what this regex captures from the body.",
        Text(|m, text| limits::regex(text).map(|_| m.spec.routing.group_regex = Some(text.into()))),
    ),
    setting(
        &["group_index", "key_group_index"],
        "The captures to sort by, such as `1,3,2`; 1 by default.",
        Custom(|reader, m, node| m.spec.routing.group_index = values::group_index(reader, node)),
    ),
    // Faults
    setting(
        &["task_max_seconds", "task_timeout_seconds"],
        "A task that runs longer is ended, with code 124; 0 is no limit.",
        Number(|m, seconds| m.spec.launch.task_max_seconds = above_zero(seconds)),
    ),
    setting(
        &["grace_seconds"],
        "The time from TERM to KILL, and the time that background processes get to finish; 5 by default.",
        Number(|m, seconds| m.spec.launch.grace_seconds = Some(seconds)),
    ),
    setting(
        &["background"],
        "`kill` kills what a script leaves running; `wait`, the default, waits for it and fails the task if it fails.",
        Text(|m, text| choice(text, &[("wait", false), ("kill", true)]).map(|on| m.spec.launch.kills_background = on)),
    ),
    setting(
        &["retry_rules"],
        "A list of `CODE[:RETRIES]`, such as `['91','92:3']`; the code `*` covers every other failure.",
        Custom(|reader, m, node| m.spec.faults.retry_rules = values::retry_rules(reader, node)),
    ),
    setting(
        &["retry_delay_seconds"],
        "The delay before the first retry; it then doubles, with jitter.",
        Number(|m, seconds| m.spec.faults.retry_delay_seconds = above_zero(seconds)),
    ),
    setting(
        &["max_failures"],
        "`N` or `N%`: the module pauses when that many tasks have failed for good.",
        Text(|m, text| text.parse().map(|limit| m.spec.faults.max_failures = Some(limit))),
    ),
    setting(
        &["rerun"],
        "`never` fails a task whose attempt was lost, so that it cannot run twice; `allowed` is the default.",
        Text(|m, text| choice(text, &[("allowed", false), ("never", true)]).map(|on| m.spec.faults.never_rerun = on)),
    ),
    setting(
        &["max_tasks_per_minutes", "max_tasks_per_minute"],
        "A slot that finishes more tasks in a minute goes to ERROR; at least 3.",
        Whole(3, MOST, |m, tasks| m.spec.faults.max_tasks_per_minute = Some(tasks as u32)),
    ),
    setting(
        &["task_min_seconds"],
        "A slot with two failures in a row that are quicker than this goes to ERROR.",
        Number(|m, seconds| m.spec.faults.task_min_seconds = above_zero(seconds)),
    ),
    setting(
        &["sync_outputs"],
        "No records a success without waiting until what the task wrote is on disk.",
        Flag(|m, on| m.spec.launch.skips_sync = !on),
    ),
    setting(
        &["quarantine"],
        "No keeps using a host or slot where every task fails.",
        Flag(|m, on| m.spec.faults.no_quarantine = !on),
    ),
    // Admission
    setting(
        &["dir_quota_gb", "dir_limit_gb"],
        "A task starts only while each directory holds less than its limit.",
        Custom(|reader, m, node| m.spec.launch.disk.dir_quota = values::space_limits(reader, node)),
    ),
    setting(
        &["free_space_gb", "space_free_gb", "dir_free_gb"],
        "A task starts only while each directory's file system has more than this free.",
        Custom(|reader, m, node| m.spec.launch.disk.free_space = values::space_limits(reader, node)),
    ),
    setting(
        &["task_disk_gb"],
        "GiB that one task writes, reserved against both space limits while it runs. On a head, it covers the whole vtask.",
        Number(|m, gb| m.spec.launch.disk.task_disk_gb = gb),
    ),
    setting(
        &["vtask_role"],
        "`head`, `core` or `tail`.",
        Text(|m, text| match text {
            "none" => Ok(()),
            _ => text.parse().map(|role| m.spec.admission.vtask_role = Some(role)),
        }),
    ),
    setting(
        &["vtask_size"],
        "How many vtasks a head may have open; on a module with no role, a plain counter gate.",
        Whole(0, MOST, |m, size| m.spec.admission.vtask_size = Some(size as i64)),
    ),
    setting(
        &["vtask_size_sema_copy"],
        "Yes adds a twin of each `vtask_size` counter, named with a leading `:`, for scripts.",
        Flag(|m, on| m.spec.admission.vtask_size_sema_copy = on),
    ),
    setting(
        &["node_progress_gap"],
        "How far a host may be ahead of the slowest in its group: a number, or a map from regex to number.",
        Custom(|reader, m, node| m.spec.admission.progress_gaps = values::progress_gaps(reader, node)),
    ),
    setting(
        &["progress_by"],
        "Who moves the `node_progress` counters: `engine` (the default) or `script`.",
        Text(|m, text| {
            choice(text, &[("engine", false), ("script", true)]).map(|on| m.spec.admission.progress_by_script = on)
        }),
    ),
    // Placement
    setting(
        &["slot_req"],
        "What one slot needs: a map of `cpu`, `mem_gb`, `gpu` and any other resource.",
        Custom(needs::resources),
    ),
    setting(
        &["require"],
        "A map from label to the value, or the values, of which a host needs one.",
        Custom(|reader, m, node| m.spec.needs.require = needs::label_choices(reader, node)),
    ),
    setting(
        &["prefer"],
        "The same form; a host that meets more of these is chosen first.",
        Custom(|reader, m, node| m.spec.needs.prefer = needs::label_choices(reader, node)),
    ),
    setting(
        &["avoid"],
        "Modules with which it never shares a host.",
        Custom(|reader, m, node| m.spec.needs.avoid = needs::avoided(reader, node)),
    ),
    setting(
        &["spread"],
        "A label, or `host`: no two of its slots have the same value of it.",
        Text(|m, text| check_resource_name(text).map(|()| m.spec.needs.spread = Some(text.into()))),
    ),
    setting(
        &["max_per_host"],
        "The most slots that it may have on one host.",
        Whole(1, MOST, |m, slots| m.spec.needs.max_per_host = Some(slots as u32)),
    ),
    setting(
        &["priority"],
        "A whole number; a higher one may evict a lower one. The app's by default.",
        Text(|m, text| needs::priority(text).map(|priority| m.spec.needs.priority = priority)),
    ),
    setting(
        &["best_effort"],
        "Yes uses CPU and memory that others claim and leave unused, and yields to all other work.",
        Flag(|m, on| m.spec.needs.best_effort = on),
    ),
    setting(&["pin"], "Yes gives each slot cores of its own.", Flag(|m, on| m.spec.needs.pin = on)),
    setting(
        &["gang"],
        "How many slots each task gets at once. All of them start, or none does.",
        Whole(1, limits::GANG_MEMBERS as u64, |m, members| m.spec.needs.gang = Some(members as u32)),
    ),
    setting(
        &["gang_start"],
        "`all` runs the script in every member of a gang, and `first` in member 0 only, for `mpirun`. The default is `all`.",
        Text(|m, text| text.parse().map(|start| m.spec.needs.gang_start = start)),
    ),
    setting(
        &["oom_growth"],
        "A task that runs out of memory runs again with `mem_gb` times this.",
        Text(|m, text| needs::growth(text).map(|factor| m.spec.needs.oom_growth = Some(factor))),
    ),
    setting(
        &["replicas"],
        "Makes the module a service, with this many long-lived copies.",
        Whole(0, limits::REPLICAS as u64, |m, count| m.spec.service.get_or_insert_default().replicas = count as u32),
    ),
    setting(&["ready"], "A command, in the form of `run`, that exits 0 once a replica is up.", Custom(needs::ready)),
    setting(
        &["autoscaling"],
        "A map of `enabled` and the settings that then set its count of slots on each host.",
        Custom(|reader, m, node| m.spec.slots.autoscaling = needs::autoscaling(reader, node)),
    ),
];

/// The flags that `slot_options` may list.
pub(crate) const SLOT_OPTIONS: &[&str] = &[
    "slot_on_head",
    "tmpfs_workdir",
    "reserved_on_exit",
    "always_running",
    "disable_local_mapping",
    "disable_data_mapping",
    "disable_tmp_mapping",
];

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{app::TOP_KEYS, cluster::HOST_KEYS, module::MODULE_KEYS};

    const PAGE: &str = include_str!("../../../docs/app-file.md");

    fn section(title: &str) -> &'static str {
        PAGE.split("\n#").find(|section| section.lines().next().unwrap().ends_with(title)).unwrap()
    }

    fn assert_documented<T>(table: &[Setting<T>]) {
        for setting in table {
            let names = format!("`{}`", setting.names.join("`, `"));
            let expected = format!("| {names} | {} |", setting.doc);
            assert!(PAGE.contains(&expected), "docs/app-file.md lacks: {expected}");
        }
    }

    #[test]
    fn the_reference_page_has_every_setting_and_key() {
        assert_documented(APP_SETTINGS);
        assert_documented(MODULE_SETTINGS);
        let keys = [TOP_KEYS, MODULE_KEYS].concat().concat();
        for (title, names) in [("Keys", keys), ("Clusters", HOST_KEYS.concat()), ("needless", NEEDLESS.to_vec())] {
            for name in names {
                assert!(section(title).contains(&format!("`{name}`")), "docs/app-file.md lacks: {name}");
            }
        }
    }
}
