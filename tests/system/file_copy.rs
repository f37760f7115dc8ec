//! The built-in module `file-copy`, which needs rsync.

use crate::support::*;

const NAMES: [&str; 3] = ["#-a *.txt", "d/$(touch x) 数据", "d/e/f,g"];

fn pipeline(sandbox: &Sandbox, source: &str, copy_keys: &str) -> Call {
    for name in NAMES {
        sandbox.write(format!("in/{name}"), name);
    }
    sandbox.app(&format!(
        "modules:
           list: {{base_image: 'builtin:dir-list', environments: ['PREFIX_URL={source}'], sink_modules: [copy]}}
           copy: {{base_image: scalebox/file-copy, sink_modules: [use], {copy_keys}}}
           use: {{run: 'echo \"$1\" >> used'}}"
    ));
    sandbox.scalebox("run --wait").stdin(".\n")
}

fn assert_copied(sandbox: &Sandbox) {
    assert_eq!(NAMES.map(|name| sandbox.read(format!("new dir/out/{name}"))), NAMES);
    assert_eq!(sorted_lines(&sandbox.read("used")), NAMES);
}

#[test]
fn listed_files_are_copied_forwarded_and_kept() {
    let sandbox = Sandbox::new();
    pipeline(&sandbox, "${PWD}/in", "environments: ['TARGET_URL=${PWD}/new dir/out']").ok();
    assert_copied(&sandbox);
    assert_eq!(NAMES.map(|name| sandbox.read(format!("in/{name}"))), NAMES);
}

#[test]
fn a_source_that_is_not_kept_goes_unless_it_is_the_target() {
    let sandbox = Sandbox::new();
    let error = pipeline(&sandbox, "${PWD}/in", "environments: ['TARGET_URL=${PWD}/in/d/..', KEEP_SOURCE=no]").fails(1);
    assert_contains(&error, "onto itself");
    assert_eq!(NAMES.map(|name| sandbox.read(format!("in/{name}"))), NAMES);
    pipeline(&sandbox, "${PWD}/in", "environments: ['TARGET_URL=${PWD}/new dir/out', KEEP_SOURCE=no]").ok();
    assert_copied(&sandbox);
    wait_until("the sources to go", || NAMES.iter().all(|name| !sandbox.path("in").join(name).exists()));
}

/// For a stand-in that calls it. Its path is left as it is, so that it finds the stand-in for `ssh`.
const REAL_RSYNC: &str = r#""$(PATH=${PATH#*shim:} command -v rsync)" "$@""#;

/// It starts with an `ssh` that, as the real one does, hands the words after the host to a shell.
fn path_with_ssh(sandbox: &Sandbox) -> String {
    let ssh = format!(
        r#"echo "$*" >> {}
        until [[ $1 = *far ]]; do shift; done; shift
        [[ $* = *rsync* ]] || echo a greeting
        exec sh -c "$*""#,
        sandbox.path("logins").display()
    );
    sandbox.script("shim/ssh", &ssh);
    format!("{}:{}", sandbox.path("shim").display(), std::env::var("PATH").unwrap())
}

fn pipeline_over_ssh(sandbox: &Sandbox, source: &str, copy_keys: &str) -> Call {
    pipeline(sandbox, &format!("{source}${{PWD}}/in"), copy_keys).env("PATH", path_with_ssh(sandbox))
}

const SIDES: [(&str, &str); 2] = [("me@far:2222", ""), ("", "me@far:2222")];

#[test]
fn either_side_may_be_remote() {
    for (source, target) in SIDES {
        let sandbox = Sandbox::new();
        pipeline_over_ssh(&sandbox, source, &format!("environments: ['TARGET_URL={target}${{PWD}}/new dir/out']")).ok();
        assert_copied(&sandbox);
        assert_contains(&sandbox.read("logins"), "-p2222 -l me far");
    }
}

#[test]
fn a_move_between_hosts_keeps_a_source_that_is_the_target() {
    for (source, target) in SIDES {
        let sandbox = Sandbox::new();
        let to = |path: &str| format!("environments: ['TARGET_URL={target}${{PWD}}/{path}', KEEP_SOURCE=no]");
        assert_contains(&pipeline_over_ssh(&sandbox, source, &to("in")).fails(1), "onto itself");
        assert_eq!(NAMES.map(|name| sandbox.read(format!("in/{name}"))), NAMES);
        pipeline_over_ssh(&sandbox, source, &to("new dir/out")).ok();
        assert_copied(&sandbox);
        wait_until("the sources to go", || sandbox.shell("find in ! -type d").ok().is_empty());
    }
}

#[test]
fn a_retry_forwards_a_remote_source_that_is_moved_already() {
    let sandbox = Sandbox::new();
    sandbox.script("code/run.sh", r#"/app/share/bin/run.sh "$@" && ((TASK_ATTEMPT == 2))"#);
    let keys = "environments: ['TARGET_URL=${PWD}/new dir/out', KEEP_SOURCE=no], \
        arguments: {code_path: ./code, retry_rules: ['1:1']}";
    pipeline_over_ssh(&sandbox, "me@far", keys).ok();
    assert_copied(&sandbox);
}

#[test]
fn the_directories_above_a_file_keep_their_own_modes() {
    let sandbox = Sandbox::new();
    sandbox.shell("mkdir -pm 700 in in/d && mkdir -p 'new dir/out/d' && chmod -R 775 'new dir'").ok();
    pipeline(&sandbox, "${PWD}/in", "environments: ['TARGET_URL=${PWD}/new dir/out']").ok();
    assert_copied(&sandbox);
    assert_eq!(sandbox.shell("stat -c %a 'new dir'/out{,/d}").ok(), "775\n775\n");
}

#[test]
fn a_code_path_overrides_the_module_and_may_call_it() {
    let sandbox = Sandbox::new();
    sandbox.script("code/run.sh", r#"TARGET_URL="$TO/out" exec /app/share/bin/run.sh "$@""#);
    pipeline(&sandbox, "${PWD}/in", "environments: ['TO=${PWD}/new dir'], arguments: {code_path: ./code}").ok();
    assert_copied(&sandbox);
}

#[test]
fn a_remote_directorys_name_is_no_pattern() {
    for (source, target) in SIDES {
        let sandbox = Sandbox::new();
        sandbox.shell("mkdir 'a[1]' a1 'b[1]' b1 && echo right > 'a[1]/f' && echo wrong > a1/f").ok();
        copy(&sandbox, &format!("'SOURCE_URL={source}${{PWD}}/a[1]', 'TARGET_URL={target}${{PWD}}/b[1]'"), "f").ok();
        assert_eq!([sandbox.read("b[1]/f"), sandbox.read("b1/f")], ["right\n", ""]);
    }
}

#[test]
fn a_move_takes_only_what_it_has_copied() {
    let (sandbox, move_from) =
        (Sandbox::new(), |host| format!("'SOURCE_URL={host}${{PWD}}/in', 'TARGET_URL=${{PWD}}/out', KEEP_SOURCE=no"));
    sandbox.shell("mkdir -p in/d far && touch in/d/f far/g && ln -s ../../far in/d/link").ok();
    assert_contains(&copy(&sandbox, &move_from("me@far"), "d").fails(1), "link is a link to a directory");
    let after_rsync = |line| sandbox.script("shim/rsync", &format!("{REAL_RSYNC} && {line}"));
    after_rsync("echo more >> in/d/f");
    assert_contains(&copy(&sandbox, &move_from(""), "d").fails(1), "f changed while it was copied");
    after_rsync("touch in/d/late");
    copy(&sandbox, &move_from(""), "d").ok();
    wait_until("the sources to go", || sandbox.shell("find far in ! -type d").ok() == "far/g\nin/d/late\n");
    assert_eq!(sandbox.shell("cat out/d/{f,link/g}").ok(), "more\n");
}

#[test]
fn rsyncs_code_is_the_tasks() {
    let sandbox = Sandbox::new();
    let app = copy(&sandbox, "'SOURCE_URL=me@far${PWD}', 'TARGET_URL=${PWD}/out'", "absent").exits(1).app_id();
    assert_eq!(sandbox.tasks(app)[0]["code"], 23);
}

fn copy(sandbox: &Sandbox, variables: &str, body: &str) -> Call {
    sandbox.app(&format!("modules: {{copy: {{base_image: 'builtin:file-copy', environments: [{variables}]}}}}"));
    sandbox.scalebox("run --wait").stdin(body).env("PATH", path_with_ssh(sandbox))
}

#[test]
fn a_copy_that_would_not_last_or_was_skipped_is_no_success() {
    let sandbox = Sandbox::new();
    sandbox.shell("mkfifo pipe").ok();
    assert_contains(&copy(&sandbox, "'SOURCE_URL=${PWD}', 'TARGET_URL=${PWD}/out'", "pipe").fails(1), "neither a file");
    let keys = "environments: [TARGET_URL=/not-on-the-host, KEEP_SOURCE=no], volumes: ['./in:/in']";
    assert_contains(&pipeline(&sandbox, "${PWD}/in", keys).fails(1), "would go with the slot");
    assert_eq!(NAMES.map(|name| sandbox.read(format!("in/{name}"))), NAMES);
}

/// `stage` copies an item from `in` to `target`, and `work` holds still before it prints the copy.
fn staging(target: &str, stage_keys: &str) -> String {
    format!(
        "modules:
           stage:
             base_image: builtin:file-copy
             slots: ['n[12]']
             environments: ['SOURCE_URL=${{PWD}}/in', 'TARGET_URL={target}']
             parameters: {{vtask_role: head, vtask_size: 1, task_dist_mode: HOST-BOUND, pod_id: disk}}
             sink_modules: [work]
             {stage_keys}
           work:
             slots: ['n[12]']
             environments: ['COPIES={target}']
             parameters: {{vtask_role: tail, task_dist_mode: HOST-BOUND, pod_id: disk}}
             run: echo $HOST_NAME >> held; ./await go; eval cat $COPIES/$1 >> used"
    )
}

fn scratch_files(fleet: &Fleet, host: &str) -> String {
    fleet.shell("find scratch -type f -o -type l").dir(fleet.agent_home(host)).run().stdout
}

#[test]
fn a_head_stages_into_the_vtasks_directory() {
    for (target, keys) in
        [("$$VTASK_DIR", ""), ("$${VTASK_DIR}/raw/", ""), ("$$VTASK_DIR/raw", "volumes: ['/tmp:/tmp']")]
    {
        let fleet = Fleet::new(&["n1"]);
        fleet.write("in/d/a", "data");
        fleet.release("go");
        fleet.finish(fleet.run(&staging(target, keys), "d/a"), 0);
        assert_eq!(fleet.read("used"), "data");
        wait_until("the copy to go", || scratch_files(&fleet, "n1").is_empty());
    }
}

#[test]
fn the_vtasks_directory_is_refused_where_a_copy_would_be_lost() {
    let sandbox = Sandbox::new();
    for (role, environments, words) in [
        ("", "SOURCE_URL=in, TARGET_URL=$$VTASK_DIR", "vtask_role"),
        ("vtask_role: head", "SOURCE_URL=in, TARGET_URL=$$VTASK_DIR/../x", "leads out"),
        ("vtask_role: head", "SOURCE_URL=me@far/in, TARGET_URL=$$VTASK_DIR, KEEP_SOURCE=no", "which a restart empties"),
    ] {
        let copy = format!("base_image: 'builtin:file-copy', environments: [{environments}], parameters: {{{role}}}");
        sandbox.app(&format!("modules: {{copy: {{{copy}}}}}"));
        assert_contains(&sandbox.scalebox("run --wait a").env("PATH", path_with_ssh(&sandbox)).fails(1), words);
    }
}

#[test]
fn a_copy_elsewhere_in_scratch_goes_when_its_item_moves_and_stays_when_it_succeeds() {
    let mut fleet = Fleet::with_server_options("--host-timeout 3", &["n1"]);
    fleet.write("in/a", "data");
    let app = fleet.run(&staging("((@p:scratch_dir))/raw", ""), "a");
    fleet.wait_for_lines("held", 1);
    assert_contains(&scratch_files(&fleet, "n1"), "scratch/raw/a\n");
    fleet.join("n2", "");
    fleet.agent_of("n1").kill();
    assert_eq!(fleet.wait_for_lines("held", 2), ["n1", "n2"]);
    fleet.join("n1", "");
    wait_until("the first copy to go", || scratch_files(&fleet, "n1").is_empty());
    fleet.release("go");
    fleet.finish(app, 0);
    wait_until("only the second to stay", || scratch_files(&fleet, "n2") == "scratch/raw/a\n");
    assert_eq!((fleet.read("in/a"), fleet.read("used")), ("data".into(), "data".into()));
}

#[test]
fn a_script_may_discard_what_its_calls_have_forwarded() {
    let sandbox = Sandbox::new();
    let script = r#"set -e
        for name in dropped "$1"; do
            : > $WORK_DIR/sink-tasks.txt
            touch "$FROM/$name"; /app/share/bin/run.sh "$name" '{"source_url":"'$FROM'"}'
        done
        /app/share/bin/run.sh dropped '{"source_url":"'$FROM'"}'; sed -i '$d' $WORK_DIR/sink-tasks.txt"#;
    sandbox.script("code/run.sh", script);
    let yaml = "modules:
           copy:
             base_image: scalebox.net/platform/file-copy:latest
             arguments: {code_path: ./code}
             environments: ['FROM=${PWD}', 'TARGET_URL=${PWD}/out']
             sink_modules: [use]
           use: {run: 'true'}";
    let tasks = sandbox.run_app(yaml, "copy,plain\ncopy,use,x\ncopy,y,{},{}\n", 0);
    assert_eq!(routes(&tasks)[3..], ["use:plain", "use:use,x", "use:y,{}"]);
    assert!(sandbox.path("out/dropped").exists());
}

const BOTH_REMOTE: &str = "'SOURCE_URL=me@far${PWD}/in', 'TARGET_URL=you@afar:2222:${PWD}/out'";

#[test]
fn jump_hosts_and_rsyncs_options_reach_the_tools() {
    let sandbox = Sandbox::new();
    sandbox.write("in/f", "data");
    sandbox.script("shim/rsync", &format!(r#"echo "$*" >> rsyncs; exec {REAL_RSYNC}"#));
    let options = "SOURCE_JUMP_SERVERS=j1, TARGET_JUMP=unused, RSYNC_BWLIMIT=9M, ZSTD_CLEVEL=5";
    copy(&sandbox, &format!("{BOTH_REMOTE}, {options}"), r#"f,{"target_jump_servers":"a@j2:22,j3"}"#).ok();
    for words in ["-J j1 -l me far", "-J a@j2:22,j3 -p2222 -l you afar"] {
        assert_contains(&sandbox.read("logins"), words);
    }
    assert_contains(&sandbox.read("rsyncs"), "--bwlimit=9M --compress --compress-choice=zstd --compress-level=5");
    assert_eq!([sandbox.read("in/f"), sandbox.read("out/f")], ["data", "data"]);
    let traffic = |received: u64, sent: u64| serde_json::json!({"received_bytes": received, "sent_bytes": sent});
    assert_eq!(sandbox.record(1)["network"], serde_json::json!({"far": traffic(4, 0), "afar": traffic(0, 4)}));
}

#[test]
fn a_relayed_move_takes_only_what_has_arrived_whole() {
    let sandbox = Sandbox::new();
    let to_move = |variables: &str| copy(&sandbox, &format!("{variables}, KEEP_SOURCE_FILE=no"), "d");
    sandbox.write("in/d/e/f", "data\n");
    assert_contains(&to_move(&BOTH_REMOTE.replace("/out", "/in")).fails(1), "onto itself");
    let after_arrival = |line| {
        let script = format!("{REAL_RSYNC} && if [[ $* = *you@* ]]; then {line}; fi");
        sandbox.script("shim/rsync", &script)
    };
    after_arrival("echo more >> in/d/e/f");
    assert_contains(&to_move(BOTH_REMOTE).fails(1), "changed while it was copied");
    after_arrival("touch in/d/late");
    to_move(BOTH_REMOTE).ok();
    assert_eq!(sandbox.shell("find in out ! -type d; cat out/d/e/f").ok(), "in/d/late\nout/d/e/f\ndata\nmore\n");
    assert_eq!(sandbox.shell("find $SCALEBOX_HOME -name '.scalebox-*'").ok(), "");
}

#[test]
fn a_retry_forwards_a_relayed_source_that_is_moved_already() {
    let sandbox = Sandbox::new();
    sandbox.script("code/run.sh", r#"/app/share/bin/run.sh "$@" && ((TASK_ATTEMPT == 2))"#);
    let keys = "environments: ['TARGET_URL=you@afar${PWD}/new dir/out', KEEP_SOURCE=no], \
        arguments: {code_path: ./code, retry_rules: ['1:1']}";
    pipeline_over_ssh(&sandbox, "me@far", keys).ok();
    assert_copied(&sandbox);
    assert_eq!(sandbox.shell("find in ! -type d").ok(), "");
}

#[test]
fn a_remote_listing_enters_links_skips_loops_and_takes_its_jump_hosts() {
    let sandbox = Sandbox::new();
    sandbox.shell("mkdir in far && touch in/a far/b && ln -s ../far in/link && ln -s ../in far/back").ok();
    sandbox.app(
        "modules:
           list: {base_image: 'builtin:dir-list', environments: ['PREFIX_URL=me@far:22:${PWD}/in', JUMP_SERVERS=j1], sink_modules: [use]}
           use: {run: 'true'}",
    );
    let list = |body| sandbox.scalebox("run --wait").stdin(body).env("PATH", path_with_ssh(&sandbox));
    assert_eq!(routes(&sandbox.tasks(list(".").app_id())), ["list:.", "use:a", "use:link/b"]);
    assert_contains(sandbox.record(1)["stderr"].as_str().unwrap(), "a loop of links is skipped");
    assert_contains(&sandbox.read("logins"), "-J j1 -p22 me@far");
    assert_contains(&list("absent").fails(1), "cannot list");
}
