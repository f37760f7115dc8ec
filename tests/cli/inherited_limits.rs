//! A task has its submitter's limits, whichever command started the server.

use crate::support::*;

const SHOW: &str = "ulimit -Sa | grep -v locks; nice; grep Cpus_allowed_list /proc/self/status";
const FIRST_CORE: &str = r"$(taskset -cp $$ | sed 's/.*: //; s/[-,].*//')";

#[test]
fn soft_limits_niceness_and_cores_are_the_submitters() {
    let sandbox = Sandbox::new();
    sandbox.script("show", SHOW);
    sandbox.app("modules: {direct: {run: ./show}, launched: {run: ./show, command: env goagent}}");
    sandbox.shell("ulimit -Ss 1024 -Sn 200 -St 5000; scalebox status").ok();
    let narrow = format!("ulimit -Ss 4096 -Sn 300 -Sc 0 -St 900 -Sf 70000; exec nice -n 3 taskset -c {FIRST_CORE}");
    for shell in ["exec", &narrow] {
        let expected = sandbox.shell(&format!("{shell} ./show")).ok();
        let ended = sandbox.shell(&format!("{shell} scalebox run --wait -- ./show")).stdin("a\n").exits(0);
        assert_eq!(ended.stdout, expected);
        assert!(!ended.stderr.contains("warning"), "{ended:?}");
        sandbox.shell(&format!("{shell} scalebox run --wait")).stdin("direct,a\nlaunched,a\n").ok();
        assert_eq!(sandbox.scalebox("app output").ok(), expected.repeat(2));
    }
}

#[test]
fn a_limit_on_file_sizes_holds_for_a_task_and_not_for_its_output() {
    let sandbox = Sandbox::new();
    sandbox.scalebox("status").ok();
    let run = |line: &str| sandbox.shell(&format!("set -o pipefail; ulimit -Sf 100; {line}")).stdin("3000000\n");
    assert_eq!(run("scalebox run --wait -- head -c {} /dev/zero | wc -c").ok(), "3000000\n");
    let app = run("scalebox run --wait -- truncate -s {} big").exits(1).app_id();
    assert_eq!(sandbox.tasks(app)[0]["code"], 128 + Signal::XFSZ.as_raw());
}

#[test]
fn what_a_task_cannot_have_is_named_with_the_way_out() {
    let sandbox = Sandbox::new();
    // Root could raise both again.
    let unprivileged = "as=$([ $EUID != 0 ] || echo setpriv --bounding-set=-sys_nice,-sys_resource)";
    sandbox.shell(&format!("{unprivileged}; ulimit -n 200 -e 0; $as nice -n 5 scalebox status")).ok();
    let run = || sandbox.scalebox("run --wait -- sh -c 'ulimit -n'").stdin("a\n").exits(0);
    let ended = run();
    assert_eq!(ended.stdout, "200\n");
    for part in ["niceness", "a hard nofile limit of 200", "scalebox server stop"] {
        assert_contains(&ended.stderr, part);
    }
    sandbox.scalebox("server stop").ok();
    let ended = run();
    assert_eq!(ended.stdout, sandbox.shell("ulimit -n").ok());
    assert!(!ended.stderr.contains("warning"), "{ended:?}");
}

#[test]
fn a_server_that_has_counted_fewer_cores_is_named() {
    let sandbox = Sandbox::new();
    sandbox.shell(&format!("taskset -c {FIRST_CORE} scalebox status")).ok();
    let cores = sandbox.shell("nproc").ok();
    let ended = sandbox.scalebox("run --wait -- sh -c 'OMP_NUM_THREADS= nproc'").stdin("a\n").exits(0);
    assert_eq!(ended.stdout, cores);
    assert_eq!(ended.stderr.contains("CPU set"), cores != "1\n", "{ended:?}");
}
