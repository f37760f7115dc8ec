//! The README's jobs, the tutorial's apps and the examples on real text, which is this project's manual. Each result
//! is compared with that of other tools, and each job must fail when one of its inputs cannot be read.

use crate::support::*;

const README: &str = include_str!("../../README.md");
const TUTORIAL: &str = include_str!("../../docs/tutorial.md");

fn with_the_manual() -> Sandbox {
    let sandbox = Sandbox::of_ordinary_user();
    ["docs", "examples", "python"].into_iter().for_each(|path| sandbox.copy_in(path));
    sandbox
}

fn apps_in(page: &str) -> Vec<&str> {
    page.split("```").filter_map(|block| block.strip_prefix("yaml\n")).collect()
}

#[track_caller]
fn output_of(sandbox: &Sandbox, line: &str) -> String {
    let output = sandbox.shell(&format!("set -o pipefail; {line}")).ok();
    assert!(!output.is_empty(), "{line}");
    output
}

/// The job must exit 1 and name the input.
#[track_caller]
fn assert_fails_without(sandbox: &Sandbox, input: &str, job: &str) {
    sandbox.shell(&format!("chmod 000 {input}")).ok();
    let ended = sandbox.shell(job).run();
    sandbox.shell(&format!("chmod 700 {input}")).ok();
    assert_eq!(ended.code, 1, "{job}\n{}", ended.stderr);
    assert_contains(&ended.stderr, input);
}

#[test]
fn the_readmes_checksums() {
    let sandbox = with_the_manual();
    let line = README.lines().find_map(|line| line.strip_prefix("find examples")).unwrap();
    let job = format!("find docs{} > sums.txt", line.replace("cargo run --release -p scalebox --", "scalebox"));
    sandbox.shell(&job).ok();
    let expected = output_of(&sandbox, "find docs -type f -exec sha256sum {} +");
    assert_eq!(sorted_lines(&sandbox.read("sums.txt")), sorted_lines(&expected));
    assert_fails_without(&sandbox, "docs/cli.md", &job);
}

/// It has repeated lines and words, commas, braces, quotes, globs, and words that look like options.
const TEXT: &str =
    "{ sed -n '/^## Running a command/,/^## Keys/p' docs/cli.md; printf '%s\\n' '-n * -e' '-n * -e'; } > text";
const SHOUTED_WORDS: &str = "tr -s ' ' '\\n' < text | tr a-z A-Z";

#[test]
fn the_tutorials_emitting_app() {
    let sandbox = with_the_manual();
    sandbox.app(apps_in(TUTORIAL)[1]);
    sandbox.shell(TEXT).ok();
    let job = "scalebox run --wait --task-file text";
    sandbox.shell(job).ok();
    assert_eq!(sandbox.scalebox("app output -k").ok(), output_of(&sandbox, SHOUTED_WORDS));
    assert_fails_without(&sandbox, "text", job);
}

#[test]
fn the_app_that_init_writes() {
    let sandbox = with_the_manual();
    sandbox.shell(&format!("{TEXT}; scalebox init hello && scalebox run --wait hello < text")).ok();
    let expected = "ONE\nTWO\nTHREE\n".to_owned() + &output_of(&sandbox, SHOUTED_WORDS);
    assert_eq!(sorted_lines(&sandbox.scalebox("app output").ok()), sorted_lines(&expected));
}

#[test]
fn the_joins_of_the_readme_and_the_tutorial() {
    for page in [README, TUTORIAL] {
        let sandbox = with_the_manual();
        sandbox.app(apps_in(page)[0]);
        sandbox.shell(r#"for page in docs/*.md; do cp "$page" "part-${page#docs/}.txt"; done"#).ok();
        let job = "scalebox run --wait";
        assert_fails_without(&sandbox, "part-cli.md.txt", job);
        assert!(!sandbox.path("total.txt").exists());
        sandbox.shell(job).ok();
        assert_eq!(sandbox.read("total.txt"), output_of(&sandbox, "cat docs/*.md | grep -c ''"));
    }
}

#[test]
fn the_tutorials_node_local_app() {
    let sandbox = with_the_manual();
    let _server = sandbox.start_server("--listen 127.0.0.1:0");
    let _agents = ["n1", "n2"].map(|name| sandbox.start_agent(name, ""));
    sandbox.app(apps_in(TUTORIAL)[2]);
    let job = "ls docs/*.md | scalebox run --wait";
    sandbox.shell(job).ok();
    let expected = output_of(&sandbox, "grep -c '' docs/*.md | tr : ' '");
    assert_eq!(sorted_lines(&sandbox.scalebox("app output").ok()), sorted_lines(&expected));
    assert_fails_without(&sandbox, "docs/cli.md", job);
}

#[test]
fn the_example_duplicates() {
    let sandbox = with_the_manual();
    sandbox.shell("mkdir docs/copies && cp docs/[c-f]*.md docs/copies && sed -i 1s/./X/ docs/copies/cli.md").ok();
    let job = "ROOT=docs RESULTS=out FILES_PER_TASK=3 scalebox run --wait examples/duplicates";
    sandbox.shell(job).ok();
    let expected =
        output_of(&sandbox, r#"find "$PWD/docs" -type f -exec md5sum {} + | sort | uniq -D -w 32 | cut -c 35-"#);
    let report = sandbox.shell("cat out/*").ok().replace("\n\n", "\n");
    assert_eq!(sorted_lines(&report), sorted_lines(&expected));
    for input in ["docs/faults.md", "docs/tutorial.md", "docs/copies"] {
        assert_fails_without(&sandbox, input, job);
    }
}

#[test]
fn the_example_node_local() {
    let sandbox = with_the_manual();
    sandbox.shell("mkdir raw && split -n 110 docs/cli.md raw/").ok();
    let job = "SOURCE=raw RESULTS=$PWD/packed scalebox run --wait examples/node-local";
    sandbox.shell(&format!("{job} && gunzip packed/* && diff -r raw packed")).ok();
    assert_fails_without(&sandbox, "raw/ab", &format!("MOST_FILES=3 {job}"));
    assert_eq!(output_of(&sandbox, "cd packed && echo *.gz"), "aa.gz ac.gz\n");
}

#[test]
fn the_example_words() {
    let sandbox = with_the_manual();
    let job = "PYTHONPATH=$PWD/python python3 examples/words/top_words.py docs/*.md docs/cli.md";
    let count = "export LC_ALL=C; cat docs/*.md docs/cli.md | tr A-Z a-z | grep -o '[a-z]\\+' | sort | uniq -c \
                 | sort -k 1,1nr -k 2 | awk 'NR <= 10 { print $1, $2 }'";
    assert_eq!(sandbox.shell(job).ok(), output_of(&sandbox, count));
    assert_fails_without(&sandbox, "docs/faults.md", job);
}
