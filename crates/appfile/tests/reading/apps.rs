//! Files that are accepted, and what they mean.

use crate::{Project, one_module, pairs};
use scalebox_model::*;

const SURVEY: &str = r#"name: survey  # 巡天
version: 1.10
specs: {anything: "${UNDEFINED}"}
parameters:
  main_router: router
  initial_status: paused
  default_sleep_count: 20
  slot_group: '{"reduce":2}'
  comment: costs ${NOTHING}
modules:
  router:
    arguments: {code_path: ./router}
  reduce:
    memo: second stage
    base_image: survey/reduce:2
    command: docker run -d --rm
      -e DEVICE=((@seq)) {{ENVS}} {{VOLUMES}} {{IMAGE}}
    arguments: {code_path: ./router/, task_max_seconds: "600", text_trunc_mode: head, slot_options: 'tmpfs_workdir,slot_on_head'}
    parameters: {retry_rules: "['91','92:3']", task_dist_mode: HOST-BOUND, pod_id: 007, visible: NO}
    environments: [LEVEL=3]
    volumes: ["/archive:/archive:ro", ./router:/mnt, router:/named, comment: three]
    slots: ["n-[01][01]:4", ~, "g0:1:g"]
    sink_modules: pack
  pack:
    run: gzip -k "${1}" $$
"#;

#[test]
fn an_app_has_every_part() {
    let project = Project::new();
    let app = project.write("router/run.sh", "").app(SURVEY);
    let shown = serde_json::to_string_pretty(&app).unwrap().replace(project.dir.to_str().unwrap(), "DIR");
    let app: AppSpec = serde_json::from_str(&shown).unwrap();
    assert_eq!((&*app.name, app.version.as_deref(), app.initial_status), ("survey", Some("1.10"), AppStatus::Paused));
    assert_eq!((app.router.as_deref(), app.slot_group["reduce"]), (Some("router"), 2));
    let [router, reduce, pack] = &app.modules[..] else { panic!("{app:?}") };
    assert_eq!(router.slots.rules, [SlotRule::on_head()]);
    assert_eq!(reduce.launch.code.as_ref().map(|code| (&*code.path, &code.commit)), Some(("DIR/router", &None)));
    assert_eq!(
        reduce.launch.command.as_deref(),
        Some("docker run -d --rm -e DEVICE=((@seq)) {{ENVS}} {{VOLUMES}} {{IMAGE}}")
    );
    assert_eq!(reduce.launch.volumes, ["/archive:/archive:ro", "DIR/router:/mnt", "DIR/router:/named"]);
    assert_eq!((reduce.launch.task_max_seconds, reduce.launch.output.keep), (Some(600.0), Keep::Tail));
    assert_eq!(reduce.slots.rules, ["n-[01][01]:4", "g0:1:g", "h0"].map(|rule| rule.parse().unwrap()));
    assert_eq!(reduce.faults.retry_rules, "91,92:3".parse().unwrap());
    assert_eq!((reduce.routing.mode, reduce.routing.pod_id.as_deref()), (DistMode::HostBound, Some("007")));
    assert!(reduce.hidden && reduce.launch.options.tmpfs_workdir);
    assert_eq!((&reduce.routing.sink_modules[..], &*reduce.cluster), (&["pack".to_owned()][..], "local"));
    assert_eq!(pack.launch.run, Some(Run::Shell(r#"gzip -k "${1}" $$"#.into())));
    assert_eq!(pack.slots, Slots::default());
}

#[test]
fn the_way_a_file_is_saved_changes_nothing() {
    let project = Project::new();
    let clean = project.write("router/run.sh", "").app(SURVEY);
    let windows = format!("\u{feff}---\n{SURVEY}\n---\n").replace('\n', "\r\n");
    assert_eq!(project.app(&windows), clean);
    assert_eq!(project.app(windows.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>()), clean);
}

#[test]
fn scalars_keep_their_source_text() {
    let module = Project::new().module("environments: {A: 007, B: 1.10, C: 1e3, D: 20260411, E: No, F: ~, G: 'null'}");
    let expected =
        [("A", "007"), ("B", "1.10"), ("C", "1e3"), ("D", "20260411"), ("E", "No"), ("F", ""), ("G", "null")];
    assert_eq!(module.launch.environments, pairs(&expected));
}

#[test]
fn a_list_or_map_may_be_a_string_that_holds_one() {
    let project = Project::new();
    for form in ["[A=1, B=x=y]", "'[A=1, B=x=y]'", "{A: 1, B: x=y}", r#"'{"A":"1","B":"x=y"}'"#, "[A: 1, null, B=x=y]"]
    {
        let module = project.module(&format!("environments: {form}"));
        assert_eq!(module.launch.environments, pairs(&[("A", "1"), ("B", "x=y")]), "{form}");
    }
    for form in ["slots: '[ab]:2'", "hosts: ['[ab]:2']", r#"slots: '["[ab]:2"]'"#, "slots: ['[ab]': 2]"] {
        assert_eq!(project.module(form).slots.rules, ["[ab]:2".parse().unwrap()], "{form}");
    }
    for form in ["[91, '*:3']", "\"['91','*:3']\"", "91,*:3"] {
        let module = project.module(&format!("arguments:\n  retry_rules: {form}"));
        assert_eq!(module.faults.retry_rules, "91,*:3".parse().unwrap(), "{form}");
    }
}

#[test]
fn space_limits_have_three_forms_and_several_spellings() {
    let project = Project::new();
    let limit = |dir: &str, gb: &str| SpaceLimit { dir: dir.into(), gb: gb.into() };
    let expected = [limit("/a:1b", "0.5"), limit(&project.path("out"), "((@v:gb*2))")];
    for setting in [
        r#"free_space_gb: '{"/a:1b":0.5,"out":((@v:gb*2))}'"#,
        "space_free_gb: /a:1b~0.5,out~((@v:gb*2))",
        "dir_free_gb: ['/a:1b:0.5', './out:((@v:gb*2))']",
        "free_space_gb./a:1b: 0.5\n  free_space_gb: {out: ((@v:gb*2))}",
    ] {
        assert_eq!(project.module(&format!("parameters:\n  {setting}")).launch.disk.free_space, expected, "{setting}");
    }
}

#[test]
fn dotted_and_nested_settings_are_the_same() {
    let project = Project::new();
    let read = |settings: &str| project.read(crate::one_module(&format!("run: x\n{settings}"))).0.unwrap();
    let nested = read("arguments: {node_progress_gap: {'n-[01]': 2, n.a: 3}, own: {b: 1}}");
    let dotted = read("arguments: {'node_progress_gap.n-[01]': 2}\nparameters: {node_progress_gap.n.a: 3, own.b: 1}");
    assert_eq!(nested, dotted);
    let module = &nested.app.unwrap().modules[0];
    assert_eq!(module.admission.progress_gaps, [("n-[01]".into(), 2), ("n.a".into(), 3)]);
    assert_eq!(module.settings["own.b"], "1");
}

#[test]
fn unset_and_switched_off_values_ask_for_nothing() {
    let module = Project::new().module(
        "base_image: ''\nslots:\narguments: {code_path: , task_max_seconds: 0, resident: no, dir_quota_gb: 0,\n  \
         autoscaling.enabled: 'false', autoscaling.max_slots: 3}",
    );
    assert_eq!((module.launch, module.slots), Default::default());
}

#[test]
fn run_is_a_shell_line_or_an_argv_list() {
    let project = Project::new();
    let run = |form: &str| project.write("tool", "").module(&format!("run: {form}")).launch.run.unwrap();
    let argv = |words: &[&str]| Run::Argv(words.iter().map(|&word| word.into()).collect());
    assert_eq!(run("[./tool, {}, '', '${X}', 010]"), argv(&[&project.path("tool"), "{}", "", "${X}", "010"]));
    assert_eq!(run(r#"'["tool","{}"]'"#), argv(&["tool", "{}"]));
    assert_eq!(run("'[ -f x ]'"), Run::Shell("[ -f x ]".into()));
}

#[test]
fn anchors_and_merges_share_settings() {
    let app = Project::new().app("modules:\n  a: &base {run: x, label: one}\n  memo: {<<: *base, label: two}\n");
    let [a, memo] = &app.modules[..] else { panic!("{app:?}") };
    assert_eq!((&memo.launch, memo.label.as_deref(), &*app.name), (&a.launch, Some("two"), "a (b)"));
}

#[test]
fn start_tasks_come_from_bodies_and_files() {
    let file = Project::new().write("list", "\u{feff}b,x,y\r\n\r\na,z,{\"k\":1}\r\n").file(
        "parameters: {start_task: 007}\nmodules:\n  a: {parameters: {start_task: {n: 1, memo: '2'}}}\n  \
         b: {arguments: {start_task: 'FILE:list'}}\n",
    );
    let show = |task: &NewTask| format!("{:?} {} {}", task.module, task.body, headers_json(&task.headers));
    assert_eq!(
        file.start_tasks.iter().map(show).collect::<Vec<_>>(),
        ["None 007 {}", r#"Some("a") {"n":1,"memo":"2"} {}"#, r#"Some("b") x,y {}"#, r#"Some("a") z {"k":"1"}"#]
    );
}

#[test]
fn a_cluster_file_declares_hosts() {
    let project = Project::new();
    let file = project.file(
        "version: 1.0.0\nclusters:\n  lab:\n    parameters: {base_data_dir: data, port: 22, local_ip_index: 2}\n    \
         hosts:\n      h0: {ip_addr: 10.0.0.1, role: head}\n      n0: {port: 2222, parameters: {total: {cpu: 8}}}\n",
    );
    let [lab] = &file.clusters[..] else { panic!("{file:?}") };
    assert_eq!((file.app.is_none(), &lab.parameters["data_root"]), (true, &project.path("data")));
    assert_eq!((lab.hosts[0].is_head, lab.hosts[0].address.as_deref()), (true, Some("10.0.0.1")));
    assert_eq!(Vec::from_iter(lab.hosts[1].parameters.clone()), pairs(&[("port", "2222"), ("total.cpu", "8")]));
}

#[test]
fn the_other_forms_word_for_the_body_is_an_error() {
    let project = Project::new();
    for (run, advice) in
        [("'echo {}'", "write `\"$1\"`"), ("echo {} > $1", "write `\"$1\"`"), ("[echo, $1]", "write `{}`")]
    {
        let messages = project.refusal(one_module(&format!("run: {run}")));
        assert!(messages.contains(advice) && messages.contains("app.yaml:3"), "{messages}");
    }
    for run in ["find . -exec wc {} +", "echo '{}'", "[sh, -c, 'echo $1', sh, {}]"] {
        project.module(&format!("run: {run}"));
    }
}

#[test]
fn the_stock_image_mounts_what_its_engines_command_would() {
    let project = Project::new();
    let keys = |options| format!("base_image: scalebox/agent\ncommand: docker run {options} {{{{IMAGE}}}} -v /c:/d");
    assert_eq!(project.module(&keys("-v /a:/b --volume=/e:/f:ro")).launch.volumes, ["/a:/b", "/e:/f:ro"]);
    assert!(project.refusal(one_module(&keys("--mount type=bind,src=/a,dst=/b"))).contains("use `volumes`"));
}

#[test]
fn a_hosts_amounts_and_role_are_checked() {
    let project = Project::new();
    let file = |host: &str| format!("clusters: {{lab: {{hosts: {{n1: {{{host}}}}}}}}}");
    let refusal = project.refusal(file("parameters: {total: {cpu: lots}}"));
    assert!(refusal.contains("bad total.cpu: `lots` is not a number"), "{refusal}");
    for (host, advice) in [("role: haed", "the only role is `head`"), ("parameters: {cpu: 8}", "mean `total.cpu`?")] {
        assert!(project.refusal(file(host)).contains(advice), "{host}");
    }
    assert!(project.read(file("role: worker")).0.is_some());
    for (parameter, advice) in [("data_rot: /a", "mean `data_root`?"), ("total.cpu: 8", "each host's `parameters`")] {
        let refusal = project.refusal(format!("clusters: {{lab: {{parameters: {{{parameter}}}}}}}"));
        assert!(refusal.contains(advice), "{refusal}");
    }
}
