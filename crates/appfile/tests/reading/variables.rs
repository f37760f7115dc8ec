//! `${NAME}`, env files, and what tasks inherit.

use crate::{Project, one_module, pairs};
use scalebox_appfile::AppSource;

fn label(project: &Project, text: &str) -> String {
    project.module(&format!("label: {text}")).label.unwrap_or_default()
}

#[test]
fn stronger_sources_win() {
    let mut project = Project::new();
    let files = ["machine.env", "user.env", "scalebox.env", "env/a.env", "env/a_b.env", "env/a_b_c.env"];
    for (rank, file) in files.iter().enumerate() {
        project.write(file, (rank..7).map(|name| format!("V{name}={rank}\n")).collect::<String>());
    }
    project.set("V6", "").env_files.push("env/a_b_c.env".into());
    assert_eq!(label(&project, "${V0}${V1}${V2}${V3}${V4}${V5}<${V6}>"), "012345<>");
}

#[test]
fn defaults_dollars_and_references() {
    let mut project = Project::new();
    project
        .write("user.env", "MORE=a")
        .write("scalebox.env", "\u{feff}A='${B}/x'\r\nexport B=\"${C:-c}\"\r\nMORE=${MORE}:b\r\nOWN=${OWN:-d}\r\n");
    project.set("EMPTY", "").set("RAW", "${A} $$");
    for (text, expected) in [
        ("${A}", "c/x"),
        ("${MORE} ${OWN}", "a:b d"),
        ("${EMPTY:-d} ${NOPE:-${B}} ${NOPE:-{x}} <${NOPE:-}>", "d c {x} <>"),
        ("$${A} $A $(id) 5$ $$$$", "${A} $A $(id) 5$ $$"),
        ("${RAW}", "${A} $$"),
    ] {
        assert_eq!(label(&project, text), expected);
    }
}

#[test]
fn a_name_for_another_app_is_left_out_with_a_warning() {
    let (file, messages) = Project::new().write("scalebox.env", "UNUSED=${NOPE}").read(one_module(""));
    assert_eq!(file.unwrap().app.unwrap().submitter.file_variables, pairs(&[]));
    assert!(messages.contains("tasks do not get `UNUSED`"), "{messages}");
}

#[test]
fn a_value_cannot_change_the_structure() {
    let value = "x, B=2]\n    run: 'y' # \"数据\"";
    let module = Project::new().set("V", value).module("environments: [A=${V}, C=${NOPE:-c}]");
    assert_eq!((module.launch.environments, module.launch.run), (pairs(&[("A", value), ("C", "c")]), None));
}

#[test]
fn built_in_names_follow_the_app() {
    let mut project = Project::new();
    project
        .set("PWD", "/stale")
        .write("sub/app.yaml", "cluster: lab\nlabel: ${PWD} ${CLUSTER_DATA_DIR}\nmodules: {m: }");
    let label = |source| project.read_source(source).0.unwrap().app.unwrap().label.unwrap();
    assert_eq!(label(AppSource::Dir("sub".into())), format!("{} /data/lab", project.path("sub")));
    assert_eq!(label(AppSource::File("sub/app.yaml".into())), format!("{} /data/lab", project.dir.display()));
    let own = "label: ${CLUSTER_DATA_DIR}\nmodules: {m: }\nclusters: {local: {parameters: {data_root: /own}}}";
    assert_eq!(project.app(own).label.unwrap(), "/own");
}

#[test]
fn bad_references_name_their_cause() {
    let project = Project::new();
    let doubling: String = (1..60).map(|n| format!("D{n}=${{D{0}}}${{D{0}}}\n", n - 1)).collect();
    project.write("scalebox.env", format!("A=${{B}}\nB=${{A}}\nC=${{NOPE}}\nD0=x\n{doubling}"));
    for (text, cause) in [
        ("${X} ${Y}", "`Y` is not defined"),
        ("${A}", "depends on itself"),
        ("${C}", "`C` uses it at scalebox.env:3"),
        ("${A", "no closing"),
        ("${A%x}", "write `$$`"),
        ("${D59}", "past the limit"),
    ] {
        let messages = project.refusal(one_module(&format!("label: {text}")));
        assert!(messages.contains(cause) && messages.contains("app.yaml:3"), "{messages}");
    }
}

#[test]
fn a_bad_env_file_is_named_but_not_quoted() {
    let mut project = Project::new();
    project.write("scalebox.env", "A=1\nTOKEN hunter2\n");
    project.env_files.push("missing.env".into());
    let messages = project.refusal(one_module(""));
    assert!(messages.contains("scalebox.env:2") && messages.contains("cannot read missing.env"), "{messages}");
    assert!(!messages.contains("hunter2"));
}

#[test]
fn tasks_of_an_app_file_inherit_the_shell_and_the_env_files() {
    let mut project = Project::new();
    project.set("PATH", "/bin").set("LC_ALL", "C").set("SECRET", "x");
    let submitter = project.write("scalebox.env", "A=/a\nLOCAL_TMPDIR=${A}/tmp\n").app(one_module("")).submitter;
    assert_eq!(submitter.environment, pairs(&[("LC_ALL", "C"), ("PATH", "/bin"), ("SECRET", "x")]));
    assert_eq!(submitter.file_variables, pairs(&[("A", "/a"), ("LOCAL_TMPDIR", "/a/tmp")]));
    assert_eq!((submitter.local_tmpdir.as_deref(), submitter.local_shmdir), (Some("/a/tmp"), None));
}

#[test]
fn shell_syntax_in_an_env_file_works_or_its_line_is_named() {
    let mut project = Project::new();
    project.set("HOME", "/me").write("scalebox.env", "export A=$HOME/x\nB=~/data\nD='$HOME'\nE=^a$|$$b~\n");
    assert_eq!(label(&project, "${A} ${B} ${D} ${E}"), "/me/x /me/data $HOME ^a$|$b~");

    project.write("scalebox.env", "A=$NOPE/x\nC=$(cat secret)\n");
    let messages = project.refusal(one_module("label: ${A}"));
    assert!(messages.contains("`A` uses it at scalebox.env:1") && messages.contains("scalebox.env:2"), "{messages}");
    assert!(!messages.contains("secret"));
    assert!(project.set("C", "exported").read(one_module("")).0.is_some());
}
