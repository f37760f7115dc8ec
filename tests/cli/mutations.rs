//! Seeded mutations of good input for the parsers of our own: each gives a sound value or an error, and never panics.

use crate::support::*;
use scalebox_appfile::{Context, Report, parse_semaphores, read_app_from_text};
use scalebox_model::*;
use scalebox_protocol::{Call, Change, Channel, Request, RequestId, ToServer};
use std::collections::BTreeMap;
use std::io::Cursor;

const PIECES: &str = "(( )) ${ :- $$ { } [ ] \" ' \\ , : # = - * / % @ 0 9223372036854775807 数 \u{feff} \0 \r \n \t";

/// The same `count` variants on every run, each a few edits away from one of the samples.
fn mutations(samples: &[impl AsRef<[u8]>], count: usize) -> impl Iterator<Item = Vec<u8>> {
    let (mut random, pieces) = (fastrand::Rng::with_seed(1), PIECES.split(' ').collect::<Vec<_>>());
    (0..count).map(move |_| {
        let mut bytes = samples[random.usize(..samples.len())].as_ref().to_vec();
        for _ in 0..random.usize(1..4) {
            let start = random.usize(..=bytes.len());
            let part = start..bytes.len().min(start + random.usize(..4));
            let new = match random.u8(..4) {
                0 => Vec::new(),
                1 => vec![random.u8(..)],
                2 => bytes[part.clone()].repeat(random.usize(2..40)),
                _ => pieces[random.usize(..pieces.len())].into(),
            };
            bytes.splice(part, new);
        }
        bytes
    })
}

fn texts(samples: &[&str], count: usize) -> impl Iterator<Item = String> {
    mutations(samples, count).map(|bytes| String::from_utf8_lossy(&bytes).into_owned())
}

#[test]
fn a_task_line_gives_a_task_that_reads_back_the_same() {
    let parse = |line: &[u8]| parse_task_line(line, |name| name == "sum");
    for line in mutations(&[r#"sum,a b,{"k":"v\"}","n":1}"#, r#"{"a":[1,{"b":2}]},{"_k":"数"}"#], 10_000) {
        let Ok(Some(task)) = parse(&line) else { continue };
        let again = [b"sum,", &task.body.0[..], b",", headers_json(&task.headers).as_bytes()].concat();
        let again = parse(&again).unwrap().unwrap();
        assert_eq!((again.body, again.headers), (task.body, task.headers), "{}", line.escape_ascii());
    }
}

#[test]
fn an_expression_that_validate_refuses_is_never_worked_out() {
    let names = BTreeMap::from([("a".to_owned(), "7".to_owned())]);
    let slot = SlotValues { seq: 3, globals: &names, parameters: &names, gpu: "2,3" };
    for text in texts(&["D((n%2+128)) (($v:a))", "(((@seq+1)*-5/@p:a)) $((1+1)) ((@gpu))"], 10_000) {
        let expanded = expand_expressions(&text, &slot);
        assert!(check_expressions(&text).is_ok() || expanded.is_err(), "{text:?}");
        assert!(has_expressions(&text) || expanded.as_ref() == Ok(&text), "{text:?}");
    }
}

#[test]
fn rules_and_semaphore_lists_stay_within_their_ranges() {
    for text in texts(&["['91','92:3','*:2']", "n-[01]:4:n-", "\"a:1\":2,\n\"b\":-3", r#"{"a":1}"#], 5_000) {
        let rules = text.parse::<RetryRules>().unwrap_or_default().0;
        assert!(rules.iter().filter_map(|rule| rule.code).all(|code| (1..=255).contains(&code)), "{text:?}");
        assert!(text.parse::<SlotRule>().ok().is_none_or(|rule| rule.count <= limits::SLOTS_PER_RULE), "{text:?}");
        assert!(parse_semaphores(&text).err().is_none_or(|error| !error.is_empty()), "{text:?}");
    }
}

#[test]
fn env_files_and_app_files_give_an_app_or_an_error() {
    const ENV: &str = "# note\nexport A='${B}-1' # note\nB=\"x\\\"${C:-(a|b)}\"\nN=2\n";
    const APP: &str = "modules:\n  m:\n    run: [echo, '{}']\n    environments: ['A=${A}']\n    slots: ['h0:${N}']\n    \
        arguments: {free_space_gb: '{\"/tmp\":((n+1))}', retry_rules: ['91:2'], node_progress_gap: {n: 2}}\n";
    let sandbox = Sandbox::new();
    let context = Context {
        attributes: Default::default(),
        cluster: None,
        earlier: Default::default(),
        working_dir: sandbox.dir(),
        environment: BTreeMap::new(),
        env_files: vec![sandbox.path("a.env")],
        site_env_files: Vec::new(),
        git_cache: sandbox.path("git"),
        data_root: Box::new(|_| Ok("/data".into())),
    };
    let is_read = |env: &[u8], app: &str| {
        sandbox.write("a.env", env);
        let mut report = Report::default();
        let is_read = read_app_from_text(app, &context, &mut report).is_some();
        assert_eq!(is_read, report.errors() == 0, "{}", report.render(false));
        assert!(is_read || report.render(false).contains("error"), "{app:?}");
        is_read
    };
    assert!(is_read(ENV.as_bytes(), APP));
    assert!(mutations(&[ENV], 700).filter(|env| is_read(env, APP)).count() > 0);
    assert!(texts(&[APP], 700).filter(|app| is_read(ENV.as_bytes(), app)).count() > 0);
}

#[test]
fn a_frame_gives_a_message_that_reads_back_the_same() {
    let encode = |message: &ToServer| {
        let mut channel = Channel::new(Cursor::new(Vec::new()));
        channel.send(message).unwrap();
        channel.stream().get_ref().clone()
    };
    let decode = |bytes| Channel::new(Cursor::new(bytes)).receive::<ToServer>();
    let tasks = parse_task_line(br#"sum,a,{"k":"v"}"#, |_| true).unwrap().into_iter().collect();
    let request = Request::Change(Change::AddTasks { app: AppId(1), tasks, direct: true });
    let sample = encode(&ToServer::Call(Call { id: RequestId::random(), request }));
    for message in mutations(&[sample], 10_000).filter_map(|bytes| decode(bytes).ok()) {
        let bytes = encode(&message);
        assert_eq!(encode(&decode(bytes.clone()).unwrap()), bytes);
    }
}

#[test]
fn a_resident_answer_costs_at_most_its_own_task() {
    const ANSWERS: usize = 60;
    let sandbox = Sandbox::new();
    let answers = mutations(&[r#""code":0,"tasks":[{"module":"next","body":"b","headers":{"k":1}}]}"#], ANSWERS);
    for (mut answer, number) in answers.zip(1..) {
        answer.retain(|byte| *byte != b'\n');
        sandbox.write(format!("answers/{number}"), answer);
    }
    sandbox.write(format!("answers/{}", ANSWERS + 1), r#""code":0}"#);
    // In a new home, a task's id is its number.
    sandbox.script(
        "answer",
        r#"while read -r _; do { printf '{"id":%s,' $((n=$(cat n)+1)); echo $n > n; cat answers/$n; echo; } >&3; done"#,
    );
    sandbox.write("n", "0");
    sandbox.app("modules: {work: {run: [./answer], slots: [h0], arguments: {resident: yes}}, next: {run: 'true'}}");
    let run = sandbox.scalebox("run --wait --timeout 100").stdin(numbers(ANSWERS + 1).replace(' ', "\n"));
    let ends = table(&sandbox.tasks(run.exits(1).app_id())[..=ANSWERS], "cause attempts");
    assert!(ends.iter().all(|end| ["exit 1", "bad_answer 1", "bad_follow_on 1"].contains(&end.as_str())), "{ends:?}");
    assert_eq!(ends[ANSWERS], "exit 1");
}
