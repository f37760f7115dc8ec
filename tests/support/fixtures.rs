//! The stores in `tests/fixtures`, and how their apps must end on either kind of store.

use super::{Sandbox, assert_contains};
use std::path::{Path, PathBuf};

/// Written by 0.1.0, with `fixtures/make old-defaults`.
pub const OLD_DEFAULTS: &str = "format-1-old-defaults.db";

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

/// Waits for the app, which must end well, and gives its output in the order of its tasks.
#[track_caller]
pub fn final_output(sandbox: &Sandbox, app: u64, options: &str) -> String {
    sandbox.scalebox(format!("app wait --timeout 80 {app}")).ok();
    sandbox.scalebox(format!("app output -k {app} {options}")).ok()
}

/// Lets the apps of [`OLD_DEFAULTS`] finish.
pub fn assert_old_defaults_hold(sandbox: &Sandbox) {
    for command in ["global set go yes", "app resume 1", "app resume 3", "task retry --app-id 5 --failed"] {
        sandbox.scalebox(command).ok();
    }
    assert_eq!(final_output(sandbox, 1, "--module shell"), "[]\n1\n");
    assert_eq!(final_output(sandbox, 1, "--module helper"), "left behind\n");
    assert_eq!(final_output(sandbox, 1, "--module word"), "to\nbe\nor\nnot\n");
    // The first was cut before the upgrade, and the second after it.
    for (module, bytes) in [("long", 3_893), ("flood", 588_895)] {
        let cut = sandbox.scalebox(format!("app output 1 --json --module {module}")).exits(1);
        assert_contains(&cut.stdout, &format!("\"stdout_cut_from\":{bytes}"));
    }

    // Two tasks had made their calls and not yet ended. The first line is the answer to a repeated `task add --direct`.
    assert_eq!(final_output(sandbox, 2, ""), "{\"num_tasks\":3}\n/data/d1\nmerged\n");
    assert_eq!(sandbox.tasks(2).len(), 5);
    assert_eq!(sandbox.scalebox("semaphore get left --app-id 2").ok(), "0\n");
    for (queue, only_item) in [("disks", "/data/d2\n"), ("taken", "/data/d1\n")] {
        assert_eq!(sandbox.scalebox(format!("queue pull {queue}")).ok(), only_item);
        sandbox.scalebox(format!("queue pull {queue}")).fails(2);
    }

    assert_eq!(final_output(sandbox, 3, ""), "two words unset local yes\n");
    assert_eq!(final_output(sandbox, 5, ""), "yes\n");
}
