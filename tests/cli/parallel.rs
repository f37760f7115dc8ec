//! What `parallel` adds to GNU parallel, and what it refuses. `tests/system/gnu_parallel.rs` compares the two.

use crate::support::*;
use std::path::Path;

/// The job says that it runs, and waits for the file `go`.
const GATED: &str = "'echo $$ > {}.pid; until [ -e go ]; do sleep 0.05; done; echo {}'";

fn is_alive(pid: &str) -> bool {
    Path::new(&format!("/proc/{pid}")).exists()
}

#[test]
fn what_is_lacking_is_refused_by_name_before_anything_runs() {
    let sandbox = Sandbox::new();
    for (options, named) in [
        ("--pipe", "`--pipe`"),
        ("-kS far", "`-S`"),
        ("--json", "`--json`"),
        ("--sshlogin=far", "`--sshlogin`"),
        ("--timeout 200%", "--timeout"),
        ("--header '%.*'", "--header"),
        ("--colsep '|'", r"write '\|'"),
        ("-j procs.txt", "--jobs"),
        ("--halt now", "--halt"),
        ("--cpu 0", "--cpu"),
        ("--cluster hpc -j 50%", "--cluster"),
        ("--tagstring '{= $_=uc =}'", "`{= $_=uc =}`"),
        ("echo {= s/a/b/ =}", "`{= s/a/b/ =}`"),
    ] {
        assert_contains(&sandbox.scalebox(format!("parallel {options} touch ::: made")).fails(255), named);
    }
    sandbox.write("notes", "not a log\n");
    assert_contains(&sandbox.scalebox("parallel --resume --joblog notes touch ::: made").fails(255), "not a job log");
    assert!(!sandbox.path("made").exists() && !sandbox.has_server());
}

#[test]
fn a_run_whose_slots_cannot_start_fails_and_does_not_wait() {
    let said = Sandbox::new().scalebox("parallel --image '' echo ::: a").fails(255);
    assert_contains(&said, "the jobs cannot start: base_image");
}

#[test]
fn a_line_past_the_limit_ends_the_run_after_the_jobs_before_it() {
    let sandbox = Sandbox::new();
    for length in [200_000, 2_000_000] {
        let ended = sandbox.scalebox("parallel echo").stdin(format!("a\n{}\nb\n", "x".repeat(length))).exits(255);
        assert_eq!(ended.stdout, "a\n");
        assert_contains(&ended.stderr, "past the limit");
    }
}

#[test]
fn the_run_outlasts_a_killed_server_and_prints_each_output_once() {
    let sandbox = Sandbox::new();
    let mut running = sandbox.scalebox(format!("parallel -k -j2 {GATED} ::: a b c d")).spawn();
    sandbox.wait_for_file("b.pid");
    let server = sandbox.server_pid();
    send_signal(server, Signal::KILL);
    wait_until("a new server", || sandbox.server_pid() != server);
    sandbox.write("go", "");
    let ended = running.wait();
    assert_eq!((ended.code, &*ended.stdout), (0, "a\nb\nc\nd\n"), "{}", ended.stderr);
    assert_eq!(sandbox.scalebox("app show --json").json()["status"], "FINISHED");
}

#[test]
fn the_jobs_end_with_the_command_and_resume_runs_only_the_rest() {
    for signal in [Signal::INT, Signal::TERM, Signal::KILL] {
        let sandbox = Sandbox::new();
        let job = "'echo $$ > {}.pid; until [ {} = a -o -e go ]; do sleep 0.05; done; echo {}'";
        let line = format!("parallel -j1 --joblog log --resume {job} ::: a b c");
        let mut running = sandbox.scalebox(&line).spawn();
        let job = sandbox.wait_for_file("b.pid");
        wait_until("the first job's line", || sandbox.read("log").lines().count() == 2);
        send_signal(running.pid(), signal);
        let ended = running.wait();
        assert_eq!((ended.code, &*ended.stdout), (128 + signal.as_raw(), "a\n"));
        wait_until("the job to end", || !is_alive(&job));
        assert_eq!(sandbox.scalebox("app show --json").json()["status"], "CANCELLED");
        sandbox.write("go", "");
        assert_eq!(sandbox.scalebox(&line).ok(), "b\nc\n");
    }
}

#[test]
fn jobs_start_while_the_input_is_still_open() {
    let sandbox = Sandbox::new();
    let mut running = sandbox.scalebox("parallel 'echo {} > {}'").spawn();
    for name in ["a", "b"] {
        running.send(format!("{name}\n"));
        sandbox.wait_for_file(name);
    }
    running.close_stdin();
    assert_eq!(running.wait().code, 0);
}

#[test]
fn a_job_or_app_that_someone_cancels_fails_the_run() {
    for (command, code, printed) in [("task cancel 1", 1, "b\n"), ("app cancel 1", 255, "")] {
        let sandbox = Sandbox::new();
        let mut running = sandbox.scalebox(format!("parallel -j1 {GATED} ::: a b")).spawn();
        sandbox.wait_for_file("a.pid");
        sandbox.scalebox(command).ok();
        sandbox.wait_for_tasks(1, "cancelled", 1);
        sandbox.write("go", "");
        let ended = running.wait();
        assert_eq!((ended.code, &*ended.stdout), (code, printed), "{}", ended.stderr);
    }
}

#[test]
fn jobs_stay_on_this_machine_and_claim_nothing_unless_asked() {
    let sandbox = Sandbox::new();
    let _server = sandbox.start_server("--listen 127.0.0.1:0");
    let _agent = sandbox.start_agent("n1", "--resource cpu=1 --resource gpu=2");
    sandbox.scalebox("host set h0 total.cpu=1 total.gpu=0").ok();
    let on_hosts = |options: &str, count: usize| {
        let job = format!("touch up{{}}; until [ $(ls up* | wc -l) = {count} ]; do sleep 0.05; done; echo $HOST_NAME");
        sandbox.shell("rm -f up*").ok();
        sorted_lines(&sandbox.scalebox(format!("parallel {options} '{job}' ::: {}", numbers(count))).ok()).join(" ")
    };
    assert_eq!(on_hosts("-j3", 3), "h0 h0 h0");
    assert_eq!(on_hosts("--cluster local", 2), "h0 n1");
    assert_eq!(on_hosts("--cluster local --gpu 1 --cpu 0.5", 2), "n1 n1");
    let halted = sandbox.scalebox("parallel --cluster local --halt soon,fail=1 'sleep 0.1; exit 7; :'");
    halted.stdin("x\n".repeat(500)).exits(7);
    assert!(sandbox.scalebox("app show --json").json()["tasks"]["cancelled"].as_u64().unwrap() > 0);
}

#[test]
fn starts_keep_their_delay() {
    let sandbox = Sandbox::new();
    for options in ["-j3", "--cpu 0.1"] {
        let started = std::time::Instant::now();
        assert_eq!(sandbox.scalebox(format!("parallel -k {options} --delay 0.3 echo ::: a b c")).ok(), "a\nb\nc\n");
        assert!(started.elapsed().as_secs_f64() >= 0.6);
    }
}

#[test]
fn large_outputs_wait_for_their_turn_with_the_server_and_are_not_kept() {
    let sandbox = Sandbox::new();
    let job = "'until [ {} != 0 -o -e 5 ]; do sleep 0.05; done; yes {} | head -c 12000000 >&2; touch {}'";
    let ended = sandbox.shell(&format!("scalebox parallel -k -j2 {job} ::: 0 1 2 3 4 5 2>&1 | uniq -c")).ok();
    assert_eq!(ended, (0..6).map(|job| format!("6000000 {job}\n")).collect::<String>());
    assert_eq!(sandbox.scalebox("app list --json").ok(), "");
}

#[test]
fn run_has_the_same_placeholders_with_no_shell() {
    let sandbox = Sandbox::new();
    let run = |line: &str, input: &str| sandbox.scalebox(format!("run --wait -k {line}")).stdin(input).ok();
    assert_eq!(run("-j1 -- echo {/.} {//} {#} {%} a{1}", "d/$x y.z\r\n\r\nb\n"), "$x y d 1 1 a{1}\nb . 2 1 a{1}\n");
    assert_eq!(run("-- printf [%s] ::: a '' 'b  c'", "unread\n"), "[a][][b  c]");
    assert_eq!(run("--tag -- echo {2}-{1.} ::: a.x \"b'\" ::: 1", ""), "a.x 1\t1-a\nb' 1\t1-b'\n");
    assert_eq!(
        run("--colsep , --header : -- echo {size} {1} {x}", "\u{feff}name,size\r\n\r\nx y,1\r\n"),
        "1 x y {x}\n"
    );
    assert_eq!(run("--dry-run -- mv {} {.}.md", "a b.txt\n"), "mv 'a b.txt' 'a b.md'\n");
    assert_eq!(run("-- scalebox parallel -k echo {.} ::: {} c.d", "a.b\n"), "a\nc\n");

    let short = sandbox.scalebox("run --wait --colsep , -- rm -r out/{2}").stdin("a\n").fails(1);
    assert_contains(&short, "the line has no column for {2}");
    let spliced = sandbox.scalebox("run --wait -- sh -c 'echo {/}' ::: 'd/~root'").fails(1);
    assert_contains(&spliced, "the shell would read as code");
    assert_contains(&sandbox.scalebox("run --wait --graph - -- echo ::: a").fails(1), "--graph gives the command");
    assert_contains(&sandbox.scalebox("run --wait -- echo :::: missing").fails(1), "cannot read missing");
}
