//! Files as the original Scalebox's users write them.

use crate::{Project, one_module};
use scalebox_appfile::{AppSource, Report, read_app};
use scalebox_model::*;

fn notes(project: &Project, yaml: &str) -> String {
    let mut report = Report::with_notes();
    read_app(&AppSource::File("app.yaml".into()), &project.write("app.yaml", yaml).context(), &mut report).unwrap();
    report.render(false)
}

fn rules(texts: &[&str]) -> Vec<SlotRule> {
    texts.iter().map(|rule| rule.parse().unwrap()).collect()
}

#[test]
fn a_module_in_the_originals_form_gets_the_stock_image() {
    let project = Project::new();
    project.write("code/run.sh", "");
    for (top, keys, is_stock) in [
        ("cluster: local", "arguments: {code_path: '${PWD}/code'}", true),
        ("cluster: local", "volumes: ['/a:/b']", true),
        ("cluster: local", "base_image: none\narguments: {code_path: '${PWD}/code'}", false),
        ("cluster: local", "arguments: {code_path: ./code}", false),
        ("cluster: local", "run: 'true'", false),
        ("name: plain", "arguments: {code_path: '${PWD}/code'}", false),
    ] {
        let yaml = format!("{top}\n{}", one_module(keys));
        let image = project.app(&yaml).modules.remove(0).launch.image;
        assert_eq!(image.as_deref(), is_stock.then_some(ImageKind::STOCK_NAME), "{yaml}");
        assert_eq!(notes(&project, &yaml).contains("gets the stock image"), is_stock, "{yaml}");
    }
}

#[test]
fn a_cluster_from_the_command_line_changes_no_image() {
    let project = Project::new();
    let mut context = project.write("app.yaml", one_module("label: forwards")).context();
    context.cluster = Some("lab".into());
    let file = read_app(&AppSource::File("app.yaml".into()), &context, &mut Report::default());
    assert_eq!(file.unwrap().app.unwrap().modules[0].launch.image, None);
}

#[test]
fn a_volumes_bare_source_is_beside_the_app_or_under_the_data_root() {
    let project = Project::new();
    for file in ["here/f", "both/f", "root/both/f", "root/there/in/f"] {
        project.write(file, "");
    }
    let app = |source: &str| {
        let module = one_module(&format!("base_image: own:1\nvolumes: ['{source}:/v:ro']"));
        format!("clusters: {{local: {{parameters: {{data_root: root}}}}}}\n{module}")
    };
    for (source, found) in [("here", "here"), ("there/in", "root/there/in"), ("./both", "both"), ("./new", "new")] {
        assert_eq!(project.app(app(source)).modules[0].launch.volumes, [project.path(found) + ":/v:ro"]);
    }
    assert!(project.refusal(app("both")).contains("write `./both` or `DIR/root/both`"));
    assert!(project.refusal(app("cache")).contains("neither beside the app file nor under the data root DIR/root"));
}

#[test]
fn containers_get_the_names_of_the_apps_own_env_files_and_not_the_sites() {
    let mut project = Project::new();
    project.write("user.env", "SECRET=1\nB=1").write("scalebox.env", "A=1\nB=2\nODD=${NOWHERE}").write("x.env", "C=3");
    project.set("A", "exported").env_files.push("x.env".into());
    let (file, messages) = project.read(one_module("base_image: own:1"));
    let submitter = file.unwrap().app.unwrap().submitter;
    let values = submitter.container_names.iter().filter_map(|name| submitter.variable(name)?.to_str());
    assert_eq!(values.collect::<Vec<_>>(), ["exported", "2", "3"]);
    assert!(messages.contains("tasks do not get `ODD`"), "{messages}");
}

#[test]
fn a_plain_pattern_is_a_prefix_unless_it_ends_in_a_digit() {
    let matched =
        |pattern| ["n", "n0", "n0-1", "n01", "an0"].map(|host| HostPattern::new(pattern).unwrap().matches(host));
    assert_eq!(matched("n"), [true, true, true, true, false]);
    assert_eq!(matched("n0"), [false, true, true, false, false]);
}

#[test]
fn a_slot_rule_with_an_empty_pattern_is_skipped_and_leaves_no_module_elastic() {
    let mut project = Project::new();
    project.set("NONE", "");
    for (keys, left) in [
        ("slots: ['${NONE}:4', 'n:2']", &["n:2"]),
        ("slots: ['${NONE}:4']", &["h0:0"]),
        ("slots: ['${NONE}']", &["h0:0"]),
        ("slots: [':1:g']\narguments: {slot_on_head: yes}", &["h0"]),
    ] {
        let (file, messages) = project.read(format!("parameters: {{main_router: m}}\n{}", one_module(keys)));
        assert_eq!(file.unwrap().app.unwrap().modules[0].slots.rules, rules(left), "{keys}");
        assert!(messages.starts_with("warning: the slot rule") && messages.contains("pattern is empty"), "{messages}");
    }
}

#[test]
fn an_absolute_code_path_may_be_missing_where_no_slot_is_on_the_head() {
    let project = Project::new();
    let keys = |path, slots| format!("arguments: {{code_path: {path}}}\nslots: [{slots}]");
    assert_eq!(project.module(&keys("/no/such/code", "'n:2'")).launch.code.unwrap().path, "/no/such/code");
    for (path, slots) in [("/no/such/code", "n, h0"), ("/no/such/code", "'.*'"), ("/no/such/code", ""), ("./no", "n")] {
        assert!(project.refusal(one_module(&keys(path, slots))).contains("No such file"), "{path} {slots}");
    }
}

#[test]
fn the_platforms_image_names_are_the_stock_image_and_the_built_in_modules() {
    assert_eq!(ImageKind::of("scalebox.net/platform/agent:1.0"), ImageKind::Stock);
    assert_eq!(ImageKind::of("scalebox.net/platform/file-copy"), ImageKind::Builtin(Builtin::FileCopy));
    assert_eq!(ImageKind::of("scalebox.net/app/agent"), ImageKind::Other);
}

#[test]
fn brackets_in_a_modules_name_make_one_module_for_each_character() {
    let project = Project::new();
    let app = project.app("modules:\n  a: {sink_modules: [calc-2x]}\n  calc-[21]x: {run: work}\n  z: {}");
    assert_eq!(Vec::from_iter(app.modules.iter().map(|module| &*module.name)), ["a", "calc-2x", "calc-1x", "z"]);
    assert_eq!(app.modules[1].launch, app.modules[2].launch);
    assert!(project.read("modules:\n  c[1-3]: {}").1.contains("`[1-3]` is no range"));
    assert!(project.refusal("modules:\n  c1: {}\n  c[12]: {}").contains("`c1` is repeated"));
    assert!(project.refusal("modules:\n  c[12][ab]: {}").contains("not a valid module name"));
}

#[test]
fn its_later_settings_are_read_or_accepted_on_a_module_with_no_code() {
    let settings = "max_sink_tasks: 9, slot_max_retries: 2, slot_start_batch_size: 4, timezone_mode: HOST, \
        grpc_server: 'a:1', initial_slot_status: OFF, skip_draining_host: yes, slot_options: disable_tmp_mapping";
    let module = one_module(&format!("slots: [h0]\nparameters: {{{settings}}}"));
    let project = Project::new();
    let app = project.app(format!("parameters: {{global_directories: [/a], is_cluster_admin: yes}}\n{module}"));
    let ModuleSpec { slots, launch, .. } = &app.modules[0];
    assert!(slots.start_off && slots.skip_drained_hosts && launch.options.disable_tmp_mapping);
    assert!(project.refusal(one_module("parameters: {initial_slot_status: OFF}")).contains("needs `slots`"));
}

#[test]
fn what_is_left_out_is_named() {
    let project = Project::new();
    for keys in [
        "base_image: scalebox.net/platform/ftp-copy",
        "base_image: hub.example/scalebox/rsync-copy:2",
        "base_image: scalebox/file-copy\nenvironments: ['SOURCE_URL=rsync://far/d']",
    ] {
        assert!(project.refusal(one_module(keys)).contains("left out"), "{keys}");
    }
    assert!(notes(&project, &one_module("parameters: {max_idle_polls: 3}")).contains("polling is left out"));
    project.write("code/run.sh", "# from t_app\npsql -c 'SELECT id FROM t_task'\ngrpcurl \\\n $GRPC_SERVER list");
    project.write("code/emit.py", r#"print('a,{"repeatable": "yes"}')"#);
    let messages = project.read(one_module("arguments: {code_path: code}")).1;
    for used in ["run.sh uses `t_task`", "run.sh uses `grpcurl`", "emit.py uses `repeatable`"] {
        assert!(messages.contains(used), "{messages}");
    }
}
