//! The variables that the platform gives to tasks, and how to tell them from the user's of the same names.
//!
//! Under `run -- CMD` the user's `APP_ID` wins, and the platform's is then in `SCALEBOX_APP_ID`. A script may also set
//! `APP_ID` for one call. [`START_VALUES`] tells these cases apart.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};

/// The same for all of a slot's tasks.
pub const SLOT_VARIABLES: [&str; 20] = [
    "APP_ID",
    "MODULE_ID",
    "PLAT_MODULE_ID",
    "MODULE_NAME",
    "PLAT_MODULE_NAME",
    "SLOT_ID",
    "SLOT_SEQ",
    "SLOT_ROLE",
    "CLUSTER",
    "HOST_NAME",
    "LOCAL_IP",
    "LOCAL_TMPDIR",
    "LOCAL_SHMDIR",
    "CLUSTER_DATA_ROOT",
    "SINK_MODULE",
    "WORK_DIR",
    "TASK_MAX_SECONDS",
    "TASK_TIMEOUT_SECONDS",
    "PLAT_TASK_MAX_SECONDS",
    "PLAT_TASK_MIN_SECONDS",
];
pub const TASK_VARIABLES: [&str; 6] =
    ["TASK_ID", "TASK_ATTEMPT", "FROM_MODULE", "FROM_IP", "VTASK_DIR", "CHECKPOINT_DIR"];
/// Those of [`TASK_VARIABLES`] that are unset where a task has no such directory. If they were empty, `set -u` would
/// let `"$VTASK_DIR/x"` write to `/x`.
pub const OPTIONAL_DIRECTORIES: [&str; 2] = ["VTASK_DIR", "CHECKPOINT_DIR"];
/// A JSON map of the values with which a slot's tasks start.
pub const START_VALUES: &str = "SCALEBOX_START_VALUES";
/// The CPUs of a slot that has claimed some.
pub const CPUS_VARIABLE: &str = "SCALEBOX_CPUS";
/// They say what kind of slot a script is in, so no other slot inherits them.
const INTERNAL_VARIABLES: [&str; 5] =
    [START_VALUES, CPUS_VARIABLE, "SCALEBOX_SLOT_SOCKET", "SCALEBOX_IN_CONTAINER", "SCALEBOX_RESIDENT"];

pub fn platform_variables() -> impl Iterator<Item = &'static str> {
    SLOT_VARIABLES.into_iter().chain(TASK_VARIABLES)
}

/// Where the platform's value goes when the user's has taken its name.
pub fn displaced_name(name: &str) -> String {
    format!("SCALEBOX_{name}")
}

fn start_values(json: &OsStr) -> BTreeMap<String, String> {
    serde_json::from_slice(json.as_encoded_bytes()).unwrap_or_default()
}

fn is_unchanged(name: &str, value: &OsStr, start_values: &BTreeMap<String, String>) -> bool {
    start_values.get(name).is_some_and(|at_start| *at_start == value.to_string_lossy())
}

/// A variable as scalebox's own commands read it: the platform's value, where the submitter's has displaced that.
pub fn variable_for_commands(name: &str, environment: impl Fn(&str) -> Option<OsString>) -> Option<OsString> {
    let value = environment(name)?;
    let is_inherited =
        || environment(START_VALUES).is_some_and(|json| is_unchanged(name, &value, &start_values(&json)));
    Some(environment(&displaced_name(name)).filter(|_| is_inherited()).unwrap_or(value))
}

/// Leaves only the user's variables in the environment of a command that a task may have started.
pub fn remove_platform_values(environment: &mut BTreeMap<OsString, OsString>) {
    if let Some(at_start) = environment.get(OsStr::new(START_VALUES)).map(|json| start_values(json)) {
        for name in platform_variables() {
            let is_users = environment.remove(OsStr::new(&displaced_name(name))).is_some();
            let is_platforms =
                |value: &OsString| TASK_VARIABLES.contains(&name) || is_unchanged(name, value, &at_start);
            if !is_users && environment.get(OsStr::new(name)).is_some_and(is_platforms) {
                environment.remove(OsStr::new(name));
            }
        }
    }
    for name in INTERNAL_VARIABLES {
        environment.remove(OsStr::new(name));
    }
}
