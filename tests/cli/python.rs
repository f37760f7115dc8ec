//! The Python package, on the real binary.

use crate::support::*;

fn python(sandbox: &Sandbox, arguments: &str) -> Call {
    let call = sandbox.shell(&format!("python3 {arguments}")).env("PYTHONDONTWRITEBYTECODE", "1");
    call.env("PYTHONPATH", concat!(env!("CARGO_MANIFEST_DIR"), "/python"))
}

#[test]
fn the_example_counts_words() {
    let sandbox = Sandbox::new();
    (1..=40).for_each(|n| drop(sandbox.write(format!("texts/{n}, a"), format!("One two, TWO\n{}", "many ".repeat(n)))));
    let example = concat!("'", env!("CARGO_MANIFEST_DIR"), "/examples/words/top_words.py' texts/*");
    assert_eq!(python(&sandbox, example).ok(), "820 many\n80 two\n40 one\n");
}

#[test]
fn a_function_emits_joins_fails_and_logs_per_task() {
    for batch in [1, 8] {
        let sandbox = Sandbox::new();
        sandbox.write(
            "work.py",
            r#"
import scalebox
@scalebox.resident
def work(task):
    print("on", task.body)
    left = task.decrement("-left")
    if task.attempt == 1 and task.body == "3":
        raise scalebox.Fail(91, "once")
    if left == 0:
        task.emit("-all, {done}", "merge", {"by": "数"})
    return 10 // int(task.body)
work.serve()
"#,
        );
        let settings = format!("{{resident: yes, task_batch_size: {batch}, retry_rules: ['91']}}");
        sandbox.app(&format!("modules: {{work: {{run: [python3, work.py], slots: [h0], parameters: {settings}}}, merge: {{run: 'echo $1'}}}}"));
        sandbox.write(
            "drive.py",
            r#"
import scalebox
app = scalebox.start(".")
app.create_semaphore("-left", 5)
print(app.add(map(str, range(5))), app.add("4"))
for result in app.results(in_order=True):
    print(result.code, result.stdout.split(), "ZeroDivisionError" in result.stderr, result.headers.get("by"))
print(app.wait(), app.semaphore("-left"))
try:
    app.pull("empty")
except scalebox.NotFound as error:
    print("empty" in str(error))
"#,
        );
        let expected = "5 0\n1 ['on', '0'] True None\n0 ['on', '1', '10'] False None\n0 ['on', '2', '5'] False None\n\
                        0 ['on', '3', '3'] False None\n0 ['on', '4', '2'] False None\n0 ['-all,', '{done}'] False 数\nFalse 0\nTrue\n";
        assert_eq!(python(&sandbox, "drive.py").ok(), expected);
    }
}
