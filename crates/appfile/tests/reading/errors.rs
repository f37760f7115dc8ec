//! Files that are refused or doubted, and what is said.

use crate::{Project, one_module};
use scalebox_model::limits;

#[test]
fn all_errors_come_in_one_run_each_at_its_line() {
    let messages = Project::new().write("empty/readme", "").refusal(
        "name: 错误 ${NOPE}
vcluster: old
paramters: {}
parameters: {main_router: ruoter}
modules:
  router:
    argumnets: {}
    task_max_seconds: 5
    arguments: {code_pth: ./empty}
  work:
    run: x
    slots: [h0:many]
    hosts: [h0]
    parameters:
      retry_rule: 1
      task_max_seconds: soon
      task_timeout_seconds: 5
      resident: ja!
    sink_modules: [wrok]
  idle: {arguments: {code_path: ./empty}}
  work: {}
",
    );
    insta::assert_snapshot!(messages);
}

#[test]
fn each_bad_value_is_named_with_its_line() {
    let project = Project::new();
    for (keys, cause) in [
        ("arguments: {code_path: ./missing}", "DIR/missing: No such file"),
        ("arguments: {code_path: app.yaml}", "not a directory"),
        ("arguments: {start_task: 'FILE:missing'}", "cannot read DIR/missing"),
        ("arguments: {retry_rules: '91:x'}", "`91:x` is not a retry rule"),
        ("arguments: {max_tasks_per_minutes: 2}", "at least 3"),
        ("arguments: {task_batch_size: 10001}", "limit of 10000"),
        ("arguments: {task_max_seconds: -1}", "negative"),
        ("arguments: {task_max_seconds: [1]}", "expected one value"),
        ("arguments: {batch_atomic: 2}", "yes, no"),
        ("arguments: {task_dist_mode: BOUND}", "HOST-BOUND"),
        ("arguments: {group_regex: '('}", "unclosed group"),
        ("arguments: {group_regex: (a), group_index: '1,2'}", "names group 2"),
        ("arguments: {dir_quota_gb: /tmp}", "/dir~GIB"),
        ("arguments: {dir_quota_gb: '/tmp~((n*))'}", "((n*))"),
        ("arguments: {dir_quota_gb: '{\"/tmp\":1'}", "not valid YAML"),
        ("arguments: {node_progress_gap: 0}", "at least 1"),
        ("arguments: {autoscaling: {enabled: yes, min_slots: 11}}", "`min_slots` 11 is above `max_slots` 10"),
        ("arguments: {autoscaling: {enabled: yes, scale_up_threshold: 80}}", "80 is above 1"),
        ("arguments: {slot_req.cpu: -1}", "`-1` is negative"),
        ("arguments: {slot_req: {mem_gb: 2G}}", "`2G` is not a number"),
        ("arguments: {slot_req: {gpu: 5000}}", "past the limit of 1024"),
        ("arguments: {slot_req: {licence: 1e30}}", "past the limit"),
        ("arguments: {slot_req: {cpu: 0}}", "need a bound"),
        ("arguments: {ready: 'true'}", "`ready` is for a service"),
        ("arguments: {oom_growth: 2}", "needs a `slot_req.mem_gb`"),
        ("arguments: {priority: high}", "`high` is not a whole number"),
        ("arguments: [a]", "expected a map"),
        ("base_image: builtin:copy", "file-copy"),
        ("base_image: a:((@tag))", "`@tag`"),
        ("command: docker run {{ENV}}", "{{ENVS}}"),
        ("command: docker run 'a", "quote"),
        ("environments: [A]", "NAME=VALUE"),
        ("environments: [A=b: c]", "in quotes"),
        ("environments: {A: \"\\0\"}", "NUL"),
        ("environments: {A: 1, A: 2}", "repeated"),
        ("volumes: [a:b]", "SOURCE:/TARGET"),
        ("run: []", "no program"),
        ("cluster: a.b", "not a valid name"),
        ("label: a: b", "not valid YAML"),
    ] {
        let messages = project.refusal(one_module(keys));
        assert!(messages.contains(cause) && messages.contains("app.yaml:3"), "{keys}\n{messages}");
        assert_eq!(messages.matches("--> ").count(), 1, "{messages}");
    }
}

#[test]
fn a_file_that_is_no_app_says_why() {
    let project = Project::new();
    project.write("list", "a\nb,{\"k\":v}\n");
    for (yaml, cause) in [
        (&b""[..], "no `modules`"),
        (b"just words", "expected a map"),
        (b"name: x\njobs: {a: {}}", "`jobs` is `modules`"),
        (b"modules: {a: }\n---\nname: b", "second YAML document"),
        (b"name: x\nlabel: caf\xe9", "app.yaml:2: this is not UTF-8"),
        (b"modules: {'a,b': }", "not a valid module name"),
        (b"modules: {a: {arguments: {start_task: 'FILE:list'}}}", "list:2"),
        (b"clusters: {c: {backend: {type: pbs}}}", "the only type is slurm"),
        (b"clusters: {c: {backend: {partition: p}}}", "needs `type: slurm`"),
        (b"clusters: {c: {backend: {type: slurm, time_limit: soon}}}", "`soon` is not a time_limit"),
        (b"clusters: {c: {backend: {type: slurm, max_nodes: 0}}}", "from 1 to 10000"),
        (b"clusters: {c: {backend: {type: slurm, sbatch_args: [--time=5]}}}", "use `time_limit`"),
        (b"clusters: {c: {hosts: {a: {role: head}, b: {role: head}}}}", "one head"),
        (b"clusters: {c: {hosts: {a: {ip_adr: x}}}}", "did you mean `ip_addr`"),
    ] {
        let messages = project.refusal(yaml);
        assert!(messages.contains(cause), "{messages}");
    }
}

#[test]
fn an_unknown_setting_is_an_error_only_where_it_could_skip_the_work() {
    let project = Project::new();
    let is_accepted = |keys: &str| {
        let (file, messages) = project.read(one_module(&format!("{keys}\narguments: {{codepath: x}}")));
        assert!(messages.contains("did you mean `code_path`"), "{messages}");
        file.is_some()
    };
    assert!(is_accepted("run: x") && is_accepted("base_image: own") && is_accepted("base_image: builtin:cron"));
    assert!(!is_accepted("label: x") && !is_accepted("base_image: hub.example/scalebox/agent:1"));
}

#[test]
fn a_setting_that_would_do_nothing_is_a_warning() {
    for (keys, why) in [
        ("arguments: {task_disk_gb: 2}", "`task_disk_gb` does nothing without `dir_quota_gb`"),
        ("arguments: {vtask_role: core, vtask_size: 2}", "`vtask_size` does nothing on a `core`"),
        ("arguments: {vtask_role: tail}", "no module is the `head`"),
        ("arguments: {retry_delay_seconds: 2}", "without `retry_rules`"),
        ("volumes: ['/a:/b:ro']", "without `base_image`"),
        ("run: ls $VTASK_DIR", "empty in a module with no `vtask_role`"),
        ("run: ls $VTASK_DIR\narguments: {vtask_role: head}", "which each host has for itself"),
        ("run: ls\narguments: {slot_group: 2}", "belongs under the app's `parameters`"),
    ] {
        let (file, messages) = Project::new().read(one_module(keys));
        assert!(file.is_some() && messages.contains(why), "{keys}\n{messages}");
    }
}

#[test]
fn a_misnamed_script_beside_a_hook_is_pointed_out() {
    let project = Project::new();
    let (file, messages) =
        project.write("code/setup.sh", "").write("code/Run.sh", "").read(one_module("arguments: {code_path: code}"));
    assert!(file.is_some() && messages.contains("has Run.sh but no run.sh"), "{messages}");
}

#[test]
fn input_past_a_limit_is_refused_by_name() {
    let project = Project::new();
    let laughs: String = (1..30).map(|n| format!("  a{n}: &a{n} [*a{0}, *a{0}]\n", n - 1)).collect();
    let modules: String = (0..=limits::MODULES_PER_APP).map(|n| format!("  m{n}:\n")).collect();
    let regex = "a".repeat(limits::REGEX_BYTES + 1);
    for (yaml, limit) in [
        ("#".repeat(limits::APP_FILE_BYTES + 1), limits::APP_FILE_BYTES),
        (format!("specs:\n  a0: &a0 {}\n{laughs}", "x".repeat(1000)), limits::APP_FILE_BYTES),
        (format!("specs: {}{}", "[".repeat(40), "]".repeat(40)), 32),
        (format!("modules:\n{modules}"), limits::MODULES_PER_APP),
        (one_module(&format!("arguments: {{group_regex: {regex}}}")), limits::REGEX_BYTES),
        (one_module(&format!("slots: ['{regex}+']")), limits::REGEX_BYTES),
    ] {
        let messages = project.refusal(yaml);
        assert!(messages.contains(&format!("limit of {limit}")) && messages.len() < 1000, "{messages}");
    }
}
