//! The README and the manual say what is true.

use crate::support::*;
use scalebox_model::limits::*;
use std::path::Path;

const REPOSITORY: &str = env!("CARGO_MANIFEST_DIR");

fn page(path: &str) -> String {
    std::fs::read_to_string(Path::new(REPOSITORY).join(path)).unwrap()
}

/// A `yaml` block becomes `app.yaml`. In a `console` block, each `$` line must print the lines below it.
fn follow(path: &str) {
    let sandbox = Sandbox::new();
    sandbox.copy_in("examples");
    for block in page(path).split("```").skip(1).step_by(2) {
        if let Some(yaml) = block.strip_prefix("yaml\n") {
            sandbox.app(yaml);
        }
        let mut lines = block.strip_prefix("console\n").unwrap_or("").split_inclusive('\n').peekable();
        while let Some(line) = lines.next() {
            let command = line.strip_prefix("$ ").expect("a command");
            let output: String = std::iter::from_fn(|| lines.next_if(|line| !line.starts_with("$ "))).collect();
            assert_eq!(sandbox.shell(command).ok(), output, "{command}");
        }
    }
}

/// Each page has a thread with its name, so a failure says which page is wrong.
#[test]
fn the_examples_on_every_page_work() {
    let mut paths = all_pages();
    paths.retain(|path| page(path).contains("```console"));
    assert!(paths.len() >= 20);
    for some in paths.chunks(6) {
        std::thread::scope(|scope| {
            for path in some {
                std::thread::Builder::new().name(path.clone()).spawn_scoped(scope, || follow(path)).unwrap();
            }
        });
    }
}

#[test]
fn every_whole_app_in_the_manual_is_valid() {
    let sandbox = Sandbox::new();
    let is_whole = |yaml: &&str| {
        (yaml.contains("modules:\n") || yaml.contains("  backend:"))
            && !yaml.contains("code_path")
            && !yaml.contains("${")
    };
    for path in pages() {
        for yaml in page(&path).split("```").filter_map(|block| block.strip_prefix("yaml\n")).filter(is_whole) {
            sandbox.app(yaml);
            let checked = sandbox.scalebox("validate").run();
            assert_eq!(checked.code, 0, "{path}: {}", checked.stderr);
        }
    }
}

fn pages() -> Vec<String> {
    let names = std::fs::read_dir(Path::new(REPOSITORY).join("docs")).unwrap().map(|entry| entry.unwrap().file_name());
    names.map(|name| format!("docs/{}", name.display())).filter(|path| path.ends_with(".md")).collect()
}

fn all_pages() -> Vec<String> {
    pages().into_iter().chain(["README.md", "CONTRIBUTING.md", "CHANGELOG.md"].map(String::from)).collect()
}

fn without_code_blocks(text: &str) -> String {
    text.split("```").step_by(2).collect()
}

/// The names by which links reach a page's headings, as GitHub makes them.
fn anchors(text: &str) -> Vec<String> {
    let is_kept = |c: &char| c.is_alphanumeric() || "_- ".contains(*c);
    let anchor = |heading: &str| heading.to_lowercase().chars().filter(is_kept).collect::<String>().replace(' ', "-");
    let text = without_code_blocks(text);
    text.lines().filter(|line| line.starts_with('#')).map(|line| anchor(line.trim_start_matches(['#', ' ']))).collect()
}

#[test]
fn the_readme_lists_every_page_and_every_link_leads_somewhere() {
    pages().iter().for_each(|path| assert_contains(&page("README.md"), &format!("]({path})")));
    for path in all_pages() {
        let file = Path::new(REPOSITORY).join(&path);
        let prose: String = without_code_blocks(&page(&path)).split('`').step_by(2).collect();
        let links = prose.split("](").skip(1).filter_map(|rest| rest.split(')').next());
        for link in links.filter(|link| !link.contains("://")) {
            let (name, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if name.is_empty() { file.clone() } else { file.with_file_name(name) };
            let has_anchor = || anchors(&std::fs::read_to_string(&target).unwrap()).iter().any(|known| known == anchor);
            assert!(target.exists() && (anchor.is_empty() || has_anchor()), "{path}: {link}");
        }
    }
}

#[test]
fn the_table_of_limits_has_every_limit_in_order() {
    let in_code = [
        BODY_BYTES,
        HEADERS_BYTES,
        FIELDS_BYTES,
        GATHER_FIELDS,
        TASKS_AWAITED,
        GRAPH_TASKS,
        GRAPH_BYTES as usize,
        ESTIMATED_SECONDS as usize,
        PARENTS_SHOWN,
        TASK_LINE_BYTES,
        EMITS_PER_ATTEMPT,
        EMIT_BYTES_PER_ATTEMPT,
        REMOVALS_PER_ATTEMPT,
        REMOVAL_BYTES_PER_ATTEMPT,
        LISTED_ITEMS,
        LISTED_BYTES,
        RECORD_LINE_BYTES as usize,
        RECORD_MAP_BYTES,
        WHOLE_OUTPUT_BYTES as usize,
        RESULT_BYTES,
        BLOB_BYTES as usize,
        OUTPUT_TEXT_BYTES,
        APP_FILE_BYTES,
        MODULES_PER_APP,
        FOR_EACH_TASKS,
        MULTIPLYING_ROWS,
        DECLARED_PATHS,
        PATH_BYTES,
        COMPARED_FILE_BYTES as usize,
        REUSE_RECORD_BYTES,
        SLOTS_PER_RULE as usize,
        REPLICAS as usize,
        GANG_MEMBERS as usize,
        NAMES_PER_REQUEST,
        TASK_REQUEST_BYTES,
        TASK_BATCH_SIZE as usize,
        REGEX_BYTES,
        REGEX_COMPILED_BYTES,
        NAME_BYTES,
        SORT_KEY_BYTES,
        VALUE_BYTES,
        SEMAPHORES_PER_REQUEST,
        SEMAPHORES_PER_ADD,
        QUEUE_VALUES_PER_CALL as usize,
        LISTED_VALUES_BYTES,
        CODE_BYTES as usize,
        FRAME_BYTES,
        NARROW_FRAME_BYTES,
        TEARDOWN_SECONDS as usize,
        ON_END_SECONDS as usize,
        LOSSES_PER_TASK as usize,
        FAILED_VTASK_DIRS,
        EVACUATIONS_PER_VTASK as usize,
        PLANNED_ENDS_PER_VTASK as usize,
        BACKEND_NODES as usize,
        HTTP_BODY_BYTES,
        HTTP_TASKS,
        HTTP_HEAD_BYTES,
        HTTP_CONNECTIONS,
        HTTP_LONG_ANSWERS,
        HTTP_PAGE_ITEMS as usize,
        APPS_IN_METRICS,
    ];
    assert_eq!(page("crates/model/src/limits.rs").matches("pub const ").count(), in_code.len());
    let amount = |cell: &str| {
        let (number, unit) = cell.split_once(' ').unwrap_or((cell, ""));
        let power = ["", "KiB", "MiB", "GiB"].iter().position(|known| *known == unit).unwrap();
        number.replace(',', "").parse::<usize>().unwrap() << (10 * power)
    };
    let text = page("docs/limits.md");
    // The last section has the limits of the file readers, which other crates keep.
    let (tables, _) = text.split_once("## Reading files").unwrap();
    let cells = tables.lines().filter_map(|row| row.strip_prefix("| ")?.split(" | ").nth(1));
    let cells = cells.filter(|cell| *cell != "at most");
    assert_eq!(cells.map(amount).collect::<Vec<_>>(), in_code);
}
