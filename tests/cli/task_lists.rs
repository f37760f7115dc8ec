//! Lists of task lines: which field is a module, and how the text is encoded.

use crate::support::*;

const REVIEW: &str = "modules: {review: , control: }";

fn utf16(text: &str, bytes_of: fn(u16) -> [u8; 2]) -> Vec<u8> {
    format!("\u{feff}{text}").encode_utf16().flat_map(bytes_of).collect()
}

#[test]
fn with_the_flag_sink_module_no_line_names_a_module() {
    let rows = ["review:case,s1", "review:control,s2"];
    let sandbox = Sandbox::new();
    sandbox.write("rows.csv", "case,s1\ncontrol,s2\n");
    sandbox.app(REVIEW);
    sandbox.shell("scalebox run --sink-module review < rows.csv").ok();
    sandbox.shell("scalebox run && scalebox task add --app-id 2 --sink-module review < rows.csv").ok();
    assert_eq!([1, 2].map(|app| routes(&sandbox.tasks(app))), [rows, rows]);
    assert_contains(&sandbox.scalebox("run --sink-module reveiw").fails(1), "no module `reveiw`");

    let from_a_task = |command: &str| {
        let yaml = format!("modules: {{list: {{run: '{command} < rows.csv'}}, review: , control: }}");
        let mut tasks = routes(&sandbox.run_app(&yaml, "x", 0));
        tasks.retain(|task| task != "list:x");
        tasks
    };
    assert_eq!(from_a_task("scalebox task add --sink-module review"), rows);
    assert_eq!(from_a_task("SINK_MODULE=review scalebox task add"), ["control:s2", "review:case,s1"]);
}

#[test]
fn a_list_in_which_only_some_lines_name_a_module_creates_nothing() {
    let sandbox = Sandbox::new();
    sandbox.app(REVIEW);
    let said = sandbox.scalebox("run").stdin("control,s1\ncase,s2\n").fails(1);
    assert_contains(&said, "line 1 starts with the name of module `control` and line 2 with none");
    let long: String = (0..20_000).map(|row| format!("case,s{row}\n")).chain(["control,last\n".into()]).collect();
    assert_contains(&sandbox.scalebox("run").stdin_file(&long).fails(1), "line 20001 starts with the name");
    assert_eq!(sandbox.scalebox("run").stdin("control,s1\n\nreview,control,s2\n").app_id(), 1);
    let add = sandbox.scalebox("task add --app-id 1").env("SINK_MODULE", "review");
    assert_contains(&add.stdin("case,s3\ncontrol,s4\n").fails(1), "--sink-module");
    assert_eq!(routes(&sandbox.tasks(1)), ["control:s1", "review:control,s2"]);

    sandbox.write("rows.csv", "case,s1\ncontrol,s2\n");
    sandbox.app("modules: {review: {parameters: {start_task: 'FILE:rows.csv'}}, control: }");
    assert_contains(&sandbox.scalebox("run").fails(1), "ambiguous");
}

#[test]
fn a_stream_breaks_at_its_first_line_of_the_other_form() {
    let sandbox = Sandbox::new();
    sandbox.app(REVIEW);
    let mut run = sandbox.scalebox("run --wait").spawn();
    run.send("case,s1\n");
    sandbox.wait_for_tasks(run.app_id(), "succeeded", 1);
    run.send("control,s2\n");
    let ended = run.wait();
    assert_contains(&ended.stderr, "ambiguous");
    assert_eq!((ended.code, routes(&sandbox.tasks(1))), (1, vec!["review:case,s1".to_owned()]));
}

#[test]
fn a_utf16_list_gives_the_clean_lists_tasks_wherever_it_is_read() {
    let expected = ["work:a b", "work:上海"];
    for list in [utf16("上海\r\na b\r\n", u16::to_le_bytes), utf16("上海\na b", u16::to_be_bytes)] {
        let sandbox = Sandbox::new();
        sandbox.write("list", &list);
        assert_eq!(sandbox.scalebox("run --wait -k -- echo").stdin(&list).ok(), "上海\na b\n");
        assert_eq!(sandbox.scalebox("run --wait -k --task-file list -- echo").ok(), "上海\na b\n");
        let from_file = sandbox.run_app("modules: {work: {parameters: {start_task: 'FILE:list'}}}", "", 0);
        assert_eq!(routes(&from_file), expected);
        let yaml = "modules: {list: {run: 'cp list $WORK_DIR/sink-tasks.txt', sink_modules: [work]}, work: }";
        assert_eq!(routes(&sandbox.run_app(yaml, "x", 0))[1..], expected);
    }
}

#[test]
fn each_line_of_a_stream_runs_as_it_comes_in_any_encoding() {
    for (first, second) in [(b"a\n".to_vec(), &b"b\n"[..]), (utf16("a\n", u16::to_le_bytes), b"b\0\n\0")] {
        let sandbox = Sandbox::new();
        let mut run = sandbox.scalebox("run --wait -- echo").spawn();
        run.send(first);
        wait_until("the first line", || run.stdout() == "a\n");
        run.send(second);
        wait_until("the second line", || run.stdout() == "a\nb\n");
        run.close_stdin();
        assert_eq!(run.wait().code, 0);
    }
}

#[test]
fn bodies_that_are_not_utf8_pass_untouched_and_broken_utf16_is_refused() {
    let sandbox = Sandbox::new();
    let list = b"\xFF\xFEab\ncaf\xE9\n";
    assert_eq!(sandbox.scalebox("run --wait -k -- echo").stdin(list).exits(0).stdout_bytes, list);
    let raw = sandbox.scalebox("run --wait -k -0 -- echo").stdin(b"\xFF\xFEa\0b\0").exits(0);
    assert_eq!(raw.stdout_bytes, b"\xFF\xFEa\nb\n");
    assert_contains(&sandbox.scalebox("run --wait -- echo").stdin(b"\xFF\xFEa\0\n\0b").fails(1), "UTF-16");
}
