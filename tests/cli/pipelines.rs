//! Declared pipelines: where tasks come from, and what their scripts get.

use crate::support::*;
use serde_json::{Value, json};

const AWKWARD: &str = "-n a  'b' \"c\" $(touch x) `touch x` {} {y} 数据";

#[test]
fn a_table_gives_the_same_tasks_however_it_was_saved() {
    let sandbox = Sandbox::new();
    sandbox.app(r#"modules: {m: {for_each: {table: t.csv}, run: 'echo "$1 $sample_id $to_host"'}}"#);
    for text in [
        "Sample ID,to_host\nb,007\na,x y\n",
        "\u{feff}Samples, March\r\n\r\nSAMPLE ID;TO_HOST;\r\nb;007;\r\n;;\r\n\"a\"; x y ;\r\n",
        "sample-id\tto_host\nb\t007\na\tx y",
    ] {
        sandbox.write("t.csv", text);
        // Standard input stays open, and is not waited for.
        let mut run = sandbox.scalebox("run --wait").spawn();
        wait_until("`run` to end", || !run.is_running());
        assert_eq!(sandbox.scalebox("app output -k").ok(), "b b 007\na a x y\n", "{text}");
    }
}

#[test]
fn files_lists_and_ranges_combine_in_order() {
    let sandbox = Sandbox::new();
    for name in ["raw/b/b_R1.fq", "raw/a/a_R1.fq", "raw/a/c_R1.fq", "raw/a/a_R2.fq", "raw/.d/.d_R1.fq"] {
        sandbox.write(name, "");
    }
    let yaml = r#"
        modules:
          m: {for_each: {seed: 09..10, files: "raw/{s}/{s}_R1.*", lr: [1e3]}, run: [echo, "{}", "{s}-{seed}-{lr}", "{/.}"]}"#;
    sandbox.run_app(yaml, "a line that is not read\n", 0);
    let lines = ["a-09", "b-09", "a-10", "b-10"].map(|it| format!("raw/{0}/{0}_R1.fq {it}-1e3 {0}_R1\n", &it[..1]));
    assert_eq!(sandbox.scalebox("app output -k").ok(), lines.concat());
}

#[test]
fn values_stay_text_in_variables_lists_and_words() {
    let sandbox = Sandbox::new();
    let print =
        r#"printf '<%s>' "$y" "$input" "${inputs[@]}" "${outputs[@]}" "${make_it[@]}"; touch -- "${outputs[@]}""#;
    let app = json!({"modules": {
        "make-it": {"for_each": {"y": [AWKWARD]}, "outputs": ["{y}.a", "d/{y}.b"], "run": ["touch", "--", "{outputs}"]},
        "line": {"from": "make-it", "inputs": ["{make_it}"], "outputs": ["{input}.c"], "run": print},
        "list": {"from": "make-it", "run": ["printf", "<%s>", "{y}", "-i{make_it}", "a{3}"]},
    }});
    sandbox.run_app(&app.to_string().replace("$(", "$$("), "", 0);
    let output = |module| sandbox.scalebox(format!("app output --module {module}")).ok();
    let made = format!("<{AWKWARD}.a><d/{AWKWARD}.b>");
    assert_eq!(output("line").trim_end(), format!("<{AWKWARD}><{AWKWARD}.a>{made}<{AWKWARD}.a.c>{made}"));
    assert_eq!(output("list").trim_end(), format!("<{AWKWARD}><-i{AWKWARD}.a><-id/{AWKWARD}.b><a{{3}}>"));
    assert!(!sandbox.path("x").exists());
}

#[test]
fn members_come_in_the_order_of_their_list_whenever_they_end() {
    let fleet = Fleet::new(&[]);
    let yaml = r#"
        modules:
          part:
            for_each: {group: [z, y], n: [2, 1]}
            run: '[ "$group$n" != z2 ] || ./await y-done; echo "out $group$n"'
            slots: ["h0:2"]
          one: {gather: {from: part, by: [group]}, run: 'cp "$WORK_DIR/gathered.jsonl" "$group-done"'}
          all: {gather: {from: one}, run: 'echo "${one[@]}"'}"#;
    let app = fleet.run(yaml, "");
    fleet.finish(app, 0);
    assert_eq!(fleet.on(app, "app output --module all"), "z y");
    let lines: Vec<Value> = fleet.lines("z-done").iter().map(|line| line.parse().unwrap()).collect();
    let member = |n: &str| {
        let (body, stdout) = (format!("z,{n}"), format!("out z{n}\n"));
        json!({"module": "part", "body": body, "fields": {"group": "z", "n": n}, "outputs": [], "stdout": stdout})
    };
    assert_eq!(lines, [member("2"), member("1")]);
}

#[test]
fn a_long_list_is_streamed_and_gathered_whole() {
    let sandbox = Sandbox::new();
    let yaml = r#"
        modules:
          pass: {for_each: {n: 1..12000, pad: [a-value-that-makes-the-list-too-long-for-a-variable]}}
          long: {for_each: {size: [10, 700000]}, run: 'seq "$size"'}
          all: {gather: {from: pass}, run: 'printf "%s\n" "${pass[@]}" | cut -d, -f1 | cmp - <(seq 12000)'}
          read: {gather: {from: long}, run: 'cp "$WORK_DIR/gathered.jsonl" .'}"#;
    sandbox.app(yaml);
    sandbox.scalebox("run --wait").ok();
    let lines = sandbox.read("gathered.jsonl");
    let counts = lines.lines().map(|line| line.parse::<Value>().unwrap()["stdout"].as_str().unwrap().lines().count());
    assert_eq!(Vec::from_iter(counts), [10, 700_000]);
}

#[test]
fn a_resident_worker_gets_the_same_and_is_skipped_alike() {
    let sandbox = Sandbox::new();
    sandbox.copy_in("python/scalebox");
    let worker = r#"
import json, pathlib, scalebox
def work(task):
    print(task.id, file=open("ran", "a"))
    seen = [task.fields, task.inputs, [member["stdout"] for member in task.gathered]]
    if task.fields.get("n") != "3":
        pathlib.Path(task.outputs[0]).write_text(json.dumps(seen))
    return task.fields.get("n")
scalebox.resident(work).serve()"#;
    sandbox.write("work.py", worker);
    let app = |numbers: &str| {
        let resident = "run: [python3, work.py], parameters: {resident: yes, task_batch_size: 8}";
        format!(
            "modules:\n  a: {{for_each: {{n: {numbers}}}, outputs: ['a/{{n}}'], {resident}}}\n  \
             b: {{gather: {{from: a}}, inputs: ['{{a}}'], outputs: [b.json], {resident}}}"
        )
    };
    sandbox.run_app(&app("1..2"), "", 0);
    assert_eq!(sandbox.read("b.json"), r#"[{}, ["a/1", "a/2"], ["1\n", "2\n"]]"#);
    assert_eq!(column(&sandbox.run_app(&app("1..2"), "", 0), "cause"), ["cached"; 3]);
    assert_eq!(sandbox.scalebox("run --dry-run").ok(), "");
    assert_eq!(task(&sandbox.run_app(&app("1..3"), "", 1), "a", "3")["cause"], "missing_output");
    assert_eq!(sandbox.read("ran").lines().count(), 4);
}

#[test]
fn vtasks_on_several_hosts_gather_their_parts_and_skip_what_is_made() {
    let fleet = Fleet::new(&["n1", "n2"]);
    let yaml = r#"
        modules:
          split:
            for_each: {item: [3, 0, 2]}
            run: for n in $(seq "$item"); do scalebox task add --field "n=$n" "$item.$n"; done
            sink_modules: [part]
            slots: ["^n"]
            parameters: {vtask_role: head, vtask_size: 1, task_dist_mode: HOST-BOUND}
          part:
            outputs: ["parts/{item}/{n}"]
            run: echo "$1" | tee "$output" >> ran
            slots: ["^n"]
            parameters: {vtask_role: core, task_dist_mode: HOST-BOUND}
          join:
            gather: {from: part, per: split}
            outputs: ["whole/{item}"]
            run: cat /dev/null "${part[@]}" > "$output"
            slots: ["^n"]
            parameters: {vtask_role: tail, task_dist_mode: HOST-BOUND}"#;
    for _ in 0..2 {
        let app = fleet.run(yaml, "");
        fleet.finish(app, 0);
        assert_eq!(
            ["3", "0", "2"].map(|item| fleet.read(format!("whole/{item}"))),
            ["3.1\n3.2\n3.3\n", "", "2.1\n2.2\n"]
        );
        assert_eq!(table(&fleet.list(app, "vtask list"), "status"), ["succeeded"; 3]);
        assert_eq!(fleet.lines("ran").len(), 5);
    }
}

#[test]
fn an_update_reads_the_table_where_the_app_runs_and_adds_no_task() {
    let sandbox = Sandbox::new();
    sandbox.write("t.csv", "x\n1\n");
    let app = |run: &str| format!("modules: {{m: {{for_each: {{table: t.csv}}, outputs: ['o{{x}}'], run: '{run}'}}}}");
    sandbox.run_app(&app("false"), "", 1);
    sandbox.write("t.csv", "x\n1\n2\n");
    sandbox.app(&app("touch $output"));
    assert_contains(&sandbox.scalebox("app update 1").dir(sandbox.root()).exits(0).stderr, "adds no task");
    sandbox.scalebox("task retry --failed --app-id 1").ok();
    sandbox.scalebox("app wait 1").ok();
    assert_eq!([sandbox.path("o1").exists(), sandbox.path("o2").exists()], [true, false]);
}

#[test]
fn every_refusal_names_its_place_and_creates_nothing() {
    let sandbox = Sandbox::new();
    sandbox.write("t.csv", "s,lane,file\nA,1,raw.txt\n\nA,2,lost.txt\n../B,3,raw.txt\n");
    sandbox.write("raw.txt", "");
    for (name, text) in
        [("digit", "s,1st\na,b"), ("twice", "A b,a_b\n1,2"), ("taken", "s,output\na,b"), ("bare", "s\n")]
    {
        sandbox.write(format!("{name}.csv"), text);
    }
    let table = "for_each: {table: t.csv}";
    for (keys, message) in [
        (&*format!("{table}, inputs: ['{{file}}']"), "t.csv, row 4, column 3 (file): the input `lost.txt` is missing"),
        (&format!("{table}, outputs: ['{{s/}}.bam']"), "row 4, column 1 (s): two tasks have the same output `A.bam`"),
        (&format!("{table}, outputs: ['o/{{s}}{{lane}}']"), "row 5, column 1 (s): a value leads the output"),
        (
            &format!("{table}, outputs: ['{{lnae}}']"),
            "unknown field `lnae` for the tasks of module m; did you mean `lane`?",
        ),
        (&format!("{table}, run: [echo, '{{lnae}}']"), "unknown field `lnae`"),
        (&format!("{table}, run: 'echo {{lane}}'"), "write `\"$lane\"`"),
        (&format!("{table}, run: [sh, -c, 'echo {{lane}}']"), "would read the value of `{lane}` as code"),
        (&format!("{table}, outputs: [$lane]"), "write `{lane}`"),
        ("from: first, run: 'cat {first}'", "write `\"${first[@]}\"`"),
        ("for_each: once, inputs: [raw.txt], outputs: [./raw.txt]", "is also the task's output"),
        ("for_each: once, inputs: [made]", "add `after: first`"),
        ("for_each: once, outputs: [made/x]", "lies in `made`"),
        ("for_each: {n: 1..2}, outputs: [..]", "must end in the name"),
        ("for_each: {files: '{n}.txt'}, outputs: [raw.txt]", "`files` matches `raw.txt`"),
        ("for_each: {files: '{n}.fq'}", "no file matches"),
        ("for_each: {table: digit.csv}", "digit.csv, row 1, column 2 (1st)"),
        ("for_each: {table: twice.csv}", "the field `a_b` is repeated"),
        ("for_each: {table: taken.csv}", "`output` cannot name a field"),
        ("for_each: {table: bare.csv}", "no rows"),
        ("for_each: {table: lost.csv}", "cannot read lost.csv"),
        ("for_each: {table: t.csv, lane: [1]}", "the field `lane` is repeated"),
        ("for_each: {first: [1]}", "a module has that name"),
        ("for_each: {n: 5..1}", "no range"),
        ("for_each: {a: 1..9999, b: 1..9999}", "past the limit"),
        ("for_each: twice", "`for_each` takes `once`"),
        ("gather: {from: first, by: [s]}", "unknown field `s`"),
        ("gather: first", "gather: {from: first}"),
        ("from: frist", "did you mean `first`?"),
        ("after: m", "makes a cycle"),
        ("from: first, parameters: {batch_atomic: yes}", "batch_atomic"),
    ] {
        let run = if keys.contains("run:") { "" } else { ", run: 'true'" };
        sandbox.app(&format!(
            "modules:\n  first: {{for_each: once, outputs: [made], run: touch made}}\n  m: {{{keys}{run}}}"
        ));
        let said = sandbox.scalebox("run --wait").fails(1);
        assert_contains(&said, message);
        assert_contains(&said, "app.yaml:3");
    }
    assert!(!sandbox.has_server() && !sandbox.path("made").exists());
}
