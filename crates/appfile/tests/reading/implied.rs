//! Apps that have no file.

use crate::{Project, pairs};
use scalebox_appfile::{CodeApp, CommandApp, Report};
use scalebox_model::*;

#[test]
fn a_command_gets_the_body_and_the_whole_environment() {
    let mut project = Project::new();
    project.set("A", "own").write("scalebox.env", "A=file\nB=${A}\n");
    let words = |line: &str| line.split(' ').map(String::from).collect::<Vec<_>>();
    let build = |line, slots| {
        CommandApp { argv: words(line), slots, ..CommandApp::default() }
            .build(&project.context(), &mut Report::default())
    };
    let app = build("/bin/echo ${X}", Some(2)).unwrap();
    assert_eq!(app.submitter.environment, pairs(&[("A", "own")]));
    assert_eq!(app.submitter.file_variables, pairs(&[("B", "own")]));
    assert_eq!(app.modules[0].launch.run, Some(Run::Argv(words("/bin/echo ${X} {}"))));
    assert_eq!((&*app.name, app.modules[0].slots.unclaimed), ("echo", Some(2)));
    assert!(app.every_line_is_a_task && app.modules[0].launch.output.whole_stdout);
    assert_eq!(build("cp a {}.bak", None).unwrap().modules[0].launch.run, Some(Run::Argv(words("cp a {}.bak"))));
    assert_eq!((build("", None), build("true", Some(0))), (None, None));
}

#[test]
fn code_directories_make_an_app_that_its_printed_file_repeats() {
    let project = Project::new();
    project.write("code/run.sh", "").write("mr-code/run.sh", "").write("scalebox.env", "A=1");
    let flags = CodeApp {
        app_name: Some("x: ${y} \"数\"".into()),
        image_name: Some("own:1".into()),
        slot_regex: Some("^n[01]$:2".into()),
        ..CodeApp::default()
    };
    let app = flags.build(&project.context(), &mut Report::default()).unwrap().app.unwrap();
    let [router, main] = &app.modules[..] else { panic!("{app:?}") };
    assert_eq!((Some(&app.name), app.router.as_ref()), (flags.app_name.as_ref(), Some(&router.name)));
    assert_eq!(ImageKind::of(router.launch.image.as_ref().unwrap()), ImageKind::Stock);
    assert_eq!((&router.slots.rules[0], &main.slots.rules[0]), (&SlotRule::on_head(), &"^n[01]$:2".parse().unwrap()));
    assert_eq!(main.launch.environments, pairs(&[("A", "1")]));
    assert_eq!(app.submitter.file_variables, pairs(&[("A", "1")]));
    assert_eq!(project.app(flags.yaml(&project.context(), &mut Report::default()).unwrap()).modules, app.modules);
}

#[test]
fn with_no_code_there_is_no_app() {
    let mut report = Report::default();
    assert_eq!(CodeApp::default().build(&Project::new().context(), &mut report), None);
    assert!(report.render(false).contains("no app.yaml, ./code or ./mr-code"));
}
