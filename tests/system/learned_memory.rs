//! Tasks that name no memory and need four times what their agent's cgroup allows.

use crate::support::*;
use std::fs;
use std::path::PathBuf;

/// A cgroup with a memory limit, beneath this process's own under version 1, and beside it under version 2.
struct Cgroup(PathBuf);

impl Cgroup {
    fn with_limit(bytes: u64) -> Self {
        let memberships = fs::read_to_string("/proc/self/cgroup").unwrap();
        let own = |mark| memberships.lines().find_map(|line| Some(line.split_once(mark)?.1));
        let (parent, limit) = match own(":memory:/") {
            Some(path) => (PathBuf::from("/sys/fs/cgroup/memory").join(path), "memory.limit_in_bytes"),
            None => (PathBuf::from("/sys/fs/cgroup").join(own("0::/").unwrap()).with_file_name(""), "memory.max"),
        };
        let dir = parent.join(format!("scalebox-test-{}", std::process::id()));
        fs::create_dir(&dir).unwrap();
        fs::write(dir.join(limit), bytes.to_string()).unwrap();
        Self(dir)
    }

    fn kills(&self) -> u64 {
        let counts = ["memory.oom_control", "memory.events"].map(|file| fs::read_to_string(self.0.join(file)));
        let counts = counts.into_iter().flatten().collect::<String>();
        counts.lines().find_map(|line| line.strip_prefix("oom_kill ")).unwrap().parse().unwrap()
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        // It stays busy until the last of the agent's processes has gone.
        wait_until("the cgroup to empty", || fs::remove_dir(&self.0).is_ok() || std::thread::panicking());
    }
}

#[test]
fn the_kernel_kills_nothing_and_the_second_run_stops_nothing() {
    let cgroup = Cgroup::with_limit(800 << 20);
    let fleet = Fleet::new(&[]);
    fleet.scalebox("host drain h0").ok();
    let line =
        format!("echo $$ > {}/cgroup.procs; exec scalebox agent --name n1 --resource cpu=16", cgroup.0.display());
    let token = fleet.scalebox("server join-token").ok();
    let agent = fleet.shell(&line).env("SCALEBOX_HOME", fleet.agent_home("n1")).env("SCALEBOX_JOIN", token.trim());
    let _agent = agent.env("SCALEBOX_CGROUPS", "no").spawn();

    let yaml = "modules: {m: {run: [python3, -c, 'import time; held = b\"x\" * (200 << 20); time.sleep(0.5)']}}";
    let attempts = [16, 6].map(|tasks| {
        let app = fleet.run(yaml, &numbers(tasks));
        fleet.finish(app, 0);
        fleet.tasks(app).iter().map(|task| task["attempts"].as_u64().unwrap()).sum::<u64>()
    });
    assert_eq!(cgroup.kills(), 0);
    assert!(attempts[0] > 16 && attempts[1] == 6, "{attempts:?}");
}
