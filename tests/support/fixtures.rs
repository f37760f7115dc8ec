//! The stores in `tests/fixtures`, and how their apps must end on either kind of store.

use super::{Fleet, Sandbox, assert_contains, sorted_lines, table, wait_until};
use std::fs::File;
use std::path::{Path, PathBuf};

/// Written by 0.1.0, with `fixtures/make-format-1 old-defaults`.
pub const OLD_DEFAULTS: &str = "format-1-old-defaults.db";

/// Written by `fixtures/make-format-2`, in that directory.
pub const FORMAT_2: &str = "format-2.db";
const FORMAT_2_DIR: &str = "/tmp/scalebox-format-2";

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

/// The directory of [`FORMAT_2`]'s apps, with the files that their tasks had written. One test has it at a time.
pub struct Format2Dir {
    _lock: File,
}

impl Format2Dir {
    pub fn take() -> Self {
        let lock_path = format!("{FORMAT_2_DIR}.lock");
        // Another user's lock can be read, and that is enough to take it.
        let lock = File::open(&lock_path).or_else(|_| File::create(&lock_path)).unwrap();
        lock.lock().unwrap();
        let _left_by_a_killed_test = std::fs::remove_dir_all(FORMAT_2_DIR);
        std::fs::create_dir(FORMAT_2_DIR).unwrap();
        let dir = Self { _lock: lock };
        for (sample, lane) in [("s1", 1), ("s1", 2), ("s2", 1)] {
            std::fs::write(dir.path(&format!("{sample}.{lane}")), format!("{sample} {lane} reads\n")).unwrap();
        }
        std::fs::write(dir.path("s1.all"), "s1 1 reads\ns1 2 reads\n").unwrap();
        dir
    }

    fn path(&self, name: &str) -> PathBuf {
        Path::new(FORMAT_2_DIR).join(name)
    }

    fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.path(name)).unwrap_or_default()
    }
}

impl Drop for Format2Dir {
    fn drop(&mut self) {
        let _next_taker_tries_again = std::fs::remove_dir_all(FORMAT_2_DIR);
    }
}

/// Checks what the server shows of [`FORMAT_2`], and lets its apps finish.
pub fn assert_format_2_finishes(fleet: &Fleet, dir: &Format2Dir) {
    let apps = || fleet.scalebox("app list --json").rows();
    assert_eq!(table(&apps(), "name").join(" "), "pipeline pipeline graph gang receiver sender batch stream");
    assert!(apps()[0]["outcome"] == "succeeded" && apps()[0]["size_bytes"].as_u64().unwrap() > 1_000);
    let first = fleet.record(1);
    assert_eq!([&first["stdout"], &first["directory"]], ["s1 1 reads\n", FORMAT_2_DIR]);
    assert_eq!(fleet.table(3, "body status")[2..], ["fails failed", "last blocked"]);
    assert_eq!(fleet.table(5, "body"), ["one", "two"]);
    assert_eq!(apps()[7]["expired_tasks"], 1);

    let token = fleet.scalebox("token create --role remote").ok();
    fleet.scalebox("cluster add-remote centre").env("SCALEBOX_JOIN", token.trim()).ok();
    for command in ["global set go yes", "host set h0 total.licence=1"] {
        fleet.scalebox(command).ok();
    }
    for app in [3, 8] {
        fleet.on(app, "task retry --failed");
    }

    assert_eq!(sorted_lines(&final_output(fleet, 2, "")), ["s1 1 reads", "s1 2 reads", "s2 1 reads", "s2 2 reads"]);
    assert_eq!([dir.read("s2.all"), dir.read("logs/s2.2.log")], ["s2 1 reads\ns2 2 reads\n", "s2 2 reads\n"]);
    // App 1's `on_end` had run already.
    wait_until("on_end", || dir.read("ends") == "2 succeeded\n");
    assert_eq!(final_output(fleet, 3, ""), "first\nheld\nfails\nlast\n");
    fleet.finish(4, 0);
    assert_eq!(sorted_lines(&dir.read("members")), ["licensed 0 of 1", "model 0 of 3", "model 1 of 3", "model 2 of 3"]);
    fleet.finish(6, 0);
    assert_eq!(final_output(fleet, 5, ""), "one\ntwo\nthree\nfour\n");
    assert_eq!(final_output(fleet, 7, ""), "held\nwaiting\n");
    wait_until("the jobs to go", || fleet.scalebox("cluster show hpc --json").json()["jobs"] == serde_json::json!([]));
    fleet.finish(8, 0);
    assert_eq!(apps()[7]["tasks"]["succeeded"], 2);

    // The stored records of outputs still spare a new app its work. The task that was held has called `scalebox`, so it
    // runs again.
    std::fs::copy(fixture("format-2-pipeline.yaml"), dir.path("pipeline.yaml")).unwrap();
    let again = fleet.scalebox("run --wait pipeline.yaml").dir(FORMAT_2_DIR).app_id();
    assert_eq!(fleet.table(again, "cause"), ["cached", "cached", "cached", "exit", "cached", "cached"]);
    wait_until("its on_end", || dir.read("ends").ends_with(&format!("{again} succeeded\n")));
}
