//! The README and the manual say what is true.

use crate::support::*;
use scalebox_model::limits::*;
use std::path::Path;

const REPOSITORY: &str = env!("CARGO_MANIFEST_DIR");

fn page(path: &str) -> String {
    std::fs::read_to_string(Path::new(REPOSITORY).join(path)).unwrap()
}

/// A `yaml` block becomes `app.yaml`. In a `console` block, each `$` line must print the lines below it.
#[test]
fn the_readmes_examples_work() {
    let sandbox = Sandbox::new();
    sandbox.program("cp").arg("-r").arg(Path::new(REPOSITORY).join("examples")).arg(".").ok();
    let mut commands = 0;
    for block in page("README.md").split("```").skip(1).step_by(2) {
        if let Some(yaml) = block.strip_prefix("yaml\n") {
            sandbox.app(yaml);
        }
        for example in block.strip_prefix("console\n").into_iter().flat_map(|text| text.split("$ ").skip(1)) {
            let (command, output) = example.split_once('\n').unwrap();
            assert_eq!(sandbox.shell(command).ok(), output, "{command}");
            commands += 1;
        }
    }
    assert!(commands >= 4);
}

#[test]
fn the_readmes_links_lead_somewhere() {
    let readme = page("README.md");
    let links: Vec<_> = readme.split("](").skip(1).filter_map(|rest| rest.split([')', '#']).next()).collect();
    assert!(!links.is_empty());
    for link in links.iter().filter(|link| !link.contains("://")) {
        assert!(Path::new(REPOSITORY).join(link).exists(), "{link}");
    }
}

#[test]
fn the_table_of_limits_has_every_limit_in_order() {
    let in_code = [
        BODY_BYTES,
        HEADERS_BYTES,
        TASK_LINE_BYTES,
        EMITS_PER_ATTEMPT,
        EMIT_BYTES_PER_ATTEMPT,
        WHOLE_OUTPUT_BYTES as usize,
        OUTPUT_TEXT_BYTES,
        APP_FILE_BYTES,
        MODULES_PER_APP,
        SLOTS_PER_RULE as usize,
        REPLICAS as usize,
        NAMES_PER_REQUEST,
        TASK_BATCH_SIZE as usize,
        REGEX_BYTES,
        REGEX_COMPILED_BYTES,
        NAME_BYTES,
        SORT_KEY_BYTES,
        VALUE_BYTES,
        CODE_BYTES as usize,
        FRAME_BYTES,
        LOSSES_PER_TASK as usize,
        FAILED_VTASK_DIRS,
        HTTP_BODY_BYTES,
        HTTP_HEAD_BYTES,
        HTTP_CONNECTIONS,
        HTTP_PAGE_ITEMS as usize,
        APPS_IN_METRICS,
    ];
    assert_eq!(page("crates/model/src/limits.rs").matches("pub const ").count(), in_code.len());
    let amount = |cell: &str| {
        let (number, unit) = cell.split_once(' ').unwrap_or((cell, ""));
        let power = ["", "KiB", "MiB", "GiB"].iter().position(|known| *known == unit).unwrap();
        number.replace(',', "").parse::<usize>().unwrap() << (10 * power)
    };
    let table = page("docs/limits.md");
    let cells = table.lines().filter_map(|row| row.strip_prefix("| ")?.split(" | ").nth(1)).skip(1);
    assert_eq!(cells.map(amount).collect::<Vec<_>>(), in_code);
}
