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
        (b"clusters: {c: {backend: {type: pbs}}}", "the types are slurm, gridengine, command"),
        (b"clusters: {c: {backend: {partition: p}}}", "needs a `type`"),
        (b"clusters: {c: {backend: {type: slurm, sbatch_args: [--signal, 'B:USR1@60']}}}", "the job's own script"),
        (b"clusters: {c: {backend: {type: slurm, sbatch_omit: [--time]}}}", "cannot be in sbatch_omit"),
        (b"clusters: {c: {backend: {type: slurm, node: {gpus: 4}}}}", "did you mean `gpu`"),
        (b"clusters: {c: {backend: {type: slurm, submit: qsub}}}", "unknown key `submit`"),
        (b"clusters: {c: {backend: {type: command, submit: qsub}}}", "needs `cancel`"),
        (b"clusters: {c: {backend: {type: command, submit: qsub, cancel: qdel all}}}", "must name the job"),
        (b"clusters: {c: {backend: {type: gridengine, cancel: 'qdel {script}'}}}", "unknown placeholder `{script}`"),
        (b"clusters: {c: {backend: {type: gridengine, submit: qsub, after: '-h {id}'}}}", "needs the word `{after}`"),
        (b"clusters: {c: {backend: {type: gridengine, id_pattern: '[0-9]+'}}}", "needs a group"),
        (b"clusters: {c: {backend: {type: gridengine, qsub_args: -l h_rt=60}}}", "use `time_limit`"),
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
fn a_setting_of_ones_own_is_an_error_only_where_it_could_skip_the_work() {
    let project = Project::new();
    let is_accepted = |keys: &str| {
        let (file, messages) = project.read(one_module(&format!("{keys}\narguments: {{code: x}}")));
        assert!(messages.contains("did you mean `code_path`"), "{messages}");
        file.is_some()
    };
    assert!(is_accepted("run: x") && is_accepted("base_image: own") && is_accepted("base_image: builtin:cron"));
    assert!(!is_accepted("label: x") && !is_accepted("base_image: hub.example/scalebox/agent:1"));
}

#[test]
fn a_mistyped_or_misplaced_name_is_an_error() {
    let project = Project::new();
    for (setting, advice) in [
        ("retry_rule: ['*:2']", "mean `retry_rules`?"),
        ("vtask_sise: 1", "mean `vtask_size`?"),
        ("re_run: never", "mean `rerun`?"),
        ("Task-Max-Second: 1", "mean `task_max_seconds`?"),
        ("slot_reqs.cpu: 1", "mean `slot_req`?"),
        ("mem_gb: 4", "`slot_req: {mem_gb: …}`"),
        ("gpus: 1", "`slot_req: {gpu: …}`"),
        ("slot_req: {mem: 4}", "mean `mem_gb`?"),
        ("slot_req: {cpus: 4}", "mean `cpu`?"),
        ("slot_req: {cpu:4}", "with the space"),
        ("rerun=never", "with the space"),
        ("slot_options: slot_on_haed", "mean `slot_on_head`?"),
        ("slot_options: resident", "a setting of its own"),
        ("autoscaling: {enabled: yes, max_slot: 2}", "mean `max_slots`?"),
        ("avoid: [websever]", "mean `webserver`?"),
        ("slot_group: 2", "belongs under the app's `parameters`"),
        ("slots: [h0]", "stands beside `parameters`"),
    ] {
        let messages = project.refusal(one_module(&format!("run: x\nparameters: {{{setting}}}")) + "  webserver:\n");
        assert!(messages.contains(advice) && messages.contains("app.yaml:4"), "{setting}\n{messages}");
    }
    for (setting, advice) in [("initial_statu: PAUSED", "mean `initial_status`?"), ("rerun: never", "a module's")] {
        assert!(project.refusal(format!("parameters: {{{setting}}}\nmodules: {{m: }}")).contains(advice), "{setting}");
    }
    for keys in ["environments: [REGEX_FILTR=a]", "arguments: {regex_filter: a}"] {
        assert!(project.refusal(one_module(&format!("base_image: builtin:dir-list\n{keys}"))).contains("REGEX_FILTER"));
    }
}

#[test]
fn names_of_scaleboxs_apps_and_of_ones_own_are_no_slips() {
    let project = Project::new();
    let names = "vcluster start_message max_sink_tasks slot_max_retries slot_start_batch_size timezone_mode \
                 grpc_server global_directories is_cluster_admin min bin n id tpu level threads";
    let settings = names.split(' ').map(|name| format!("{name}: 1")).collect::<Vec<_>>().join(", ");
    let module = format!("run: x\narguments: {{{settings}, slot_options: disable_tmp_mapping, slot_req.tpu: 1}}");
    let (file, messages) = project.read(format!("parameters: {{{settings}}}\n{}", one_module(&module)));
    assert!(file.is_some(), "{messages}");
    assert!(project.read(one_module("arguments: {start_message: a}")).0.is_some());
    let module = project.module("run: x\narguments: {mem_gb: 4}\nenvironments: ['HEAP=((@p:mem_gb))']");
    assert_eq!(module.settings["mem_gb"], "4");
}

#[test]
fn a_setting_that_would_do_nothing_is_an_error_if_the_result_or_a_guard_depends_on_it() {
    for (keys, why, is_error) in [
        ("arguments: {task_disk_gb: 2}", "`task_disk_gb` does nothing without `dir_quota_gb`", true),
        ("arguments: {vtask_role: tail}", "no module is the `head`", true),
        ("arguments: {autoscaling.max_slots: 2}", "`autoscaling.enabled: yes`", true),
        ("volumes: ['/a:/b']", "without `base_image`", true),
        ("run: ls ${VTASK_DIR}/a", "not set in a module with no `vtask_role`", true),
        ("volumes: ['/a:/a:ro']", "without `base_image`", false),
        ("arguments: {retry_delay_seconds: 2}", "without `retry_rules`", false),
        ("arguments: {vtask_role: core, vtask_size: 2}\n", "`vtask_size` does nothing on a `core`", false),
    ] {
        let head = if is_error { "" } else { "  head: {arguments: {vtask_role: head}}" };
        let (file, messages) = Project::new().read(one_module(keys) + head);
        assert!(file.is_none() == is_error && messages.contains(why), "{keys}\n{messages}");
    }
}

#[test]
fn a_script_may_use_vtask_dir_where_it_has_one_or_looks_first() {
    let project = Project::new();
    for keys in [
        "run: ls $VTASK_DIR\narguments: {vtask_role: head}",
        "run: ls ${VTASK_DIR:-.}",
        "run: if [ -n \"$VTASK_DIR\" ]; then ls $VTASK_DIR; fi",
        "run: 'ls # not $VTASK_DIR'",
        "run: ls $VTASK_DIRS",
    ] {
        project.module(keys);
    }
    project.write("code/run.sh", "case $MODULE_NAME in head) ls $VTASK_DIR;; esac");
    project.app("modules: {m: {arguments: {code_path: code}}, head: {arguments: {code_path: code, vtask_role: head}}}");
}

#[test]
fn a_script_that_would_never_run_is_an_error() {
    let code = "arguments: {code_path: code}";
    for (script, text) in
        [("Run.sh", ""), ("main.py", ""), ("run.sh.txt", ""), ("work", "#!/bin/sh"), ("bin/run.sh", "")]
    {
        let project = Project::new();
        project.write("code/setup.sh", format!("chmod +x {script}")).write(&format!("code/{script}"), text);
        assert!(project.refusal(one_module(code)).contains(&format!("has {script} but no run.sh")), "{script}");
        for supplied in ["run: x", "environments: [ACTION_RUN=x]", "base_image: builtin:file-copy"] {
            assert_eq!(project.module(&format!("{code}\n{supplied}")).launch.stray_script, None);
        }
        assert_eq!(project.module(&format!("{code}\nbase_image: own")).launch.stray_script.as_deref(), Some(script));
        project.write("scalebox.env", format!("ACTION_RUN={script}")).module(code);
    }
    assert!(Project::new().refusal(one_module("environments: [ACTION_RUM=x]")).contains("mean `ACTION_RUN`?"));
}

#[test]
fn a_module_with_only_hooks_and_what_they_load_forwards() {
    let project = Project::new();
    project.write("code/check.sh", "source \"$(dirname \"$0\")/lib.sh\"").write("code/lib.sh", "");
    project.write("code/prepare.sh", "").write("code/README.md", "");
    project.module("arguments: {code_path: code}\nenvironments: [ACTION_SETUP=prepare.sh]");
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
