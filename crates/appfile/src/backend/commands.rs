//! The commands of a `command` backend, and the presets that fill them in.

use super::{read_words, time};
use crate::reader::{Fields, Reader};
use crate::report::Span;
use scalebox_model::{BatchCommands, BatchSystem};

pub(super) const KEYS: &[&[&str]] = &[
    &["submit"],
    &["after"],
    &["id_pattern"],
    &["alive"],
    &["cancel"],
    &["gone_text"],
    &["stuck_text"],
    &["queue_timeout"],
];
pub(super) const GRID_ENGINE_KEYS: &[&[&str]] = &[&["qsub_args"]];

const OF_A_NEW_JOB: &[&str] = &["{name}", "{script}", "{seconds}", "{minutes}", "{walltime}", BatchCommands::AFTER];
const OF_A_KNOWN_JOB: &[&str] = &["{id}", "{name}"];
const USUAL_QUEUE_TIMEOUT_SECONDS: u64 = 86_400;

fn split(words: &str) -> Vec<String> {
    words.split(' ').map(Into::into).collect()
}

/// Of two settings of one option the later wins, so the user's stand between our defaults and what we rely on.
fn grid_engine(qsub_args: Vec<String>) -> BatchCommands {
    let (defaults, relied_on) =
        ("qsub -wd / -o /dev/null -j y", "-terse -N {name} -b n -r n -l h_rt={seconds} {after} {script}");
    BatchCommands {
        submit: [split(defaults), qsub_args, split(relied_on)].concat(),
        after: split("-hold_jid {id}"),
        alive: split("qstat -j {id}"),
        cancel: split("qdel {id}"),
        gone_text: Some("not exist".into()),
        stuck_text: Some("error reason".into()),
        ..BatchCommands::default()
    }
}

pub(super) fn read_commands(reader: &mut Reader, system: BatchSystem, fields: &Fields, at: Span) -> BatchCommands {
    let preset = match system {
        BatchSystem::GridEngine => grid_engine(read_qsub_args(reader, fields)),
        _ => BatchCommands::default(),
    };
    let mut command = |key, placeholders, preset| read_command(reader, fields, key, placeholders).unwrap_or(preset);
    let commands = BatchCommands {
        submit: command("submit", OF_A_NEW_JOB, preset.submit),
        after: command("after", OF_A_KNOWN_JOB, preset.after),
        alive: command("alive", OF_A_KNOWN_JOB, preset.alive),
        cancel: command("cancel", OF_A_KNOWN_JOB, preset.cancel),
        id_pattern: reader.parse(fields.get("id_pattern"), id_pattern),
        gone_text: reader.string(fields.get("gone_text")).or(preset.gone_text),
        stuck_text: reader.string(fields.get("stuck_text")).or(preset.stuck_text),
        queue_timeout_seconds: reader
            .parse(fields.get("queue_timeout"), |text| time("queue_timeout", text))
            .unwrap_or(USUAL_QUEUE_TIMEOUT_SECONDS),
    };
    for (key, words) in [("submit", &commands.submit), ("cancel", &commands.cancel)] {
        if words.is_empty() {
            reader.error(at, format!("a backend of type {system} needs `{key}`, a command as a list of words"));
        }
    }
    match (commands.submit.iter().any(|word| word == BatchCommands::AFTER), fields.get("after")) {
        (true, _) if commands.after.is_empty() => {
            reader.error(fields.get("submit").at, "`{after}` stands for the words of `after`, which is not set");
        }
        (false, after) if !after.is_unset() => reader.error(after.at, "`after` needs the word `{after}` in submit"),
        (false, _) => return BatchCommands { after: Vec::new(), ..commands },
        (true, _) => {}
    }
    commands
}

fn read_qsub_args(reader: &mut Reader, fields: &Fields) -> Vec<String> {
    const REFUSED: [(&str, &str); 4] = [
        ("-t", "each job is one node, and `max_nodes` says how many there may be"),
        ("-sync", "the server follows the job itself"),
        ("-verify", "no job would be submitted"),
        ("-b", "the server submits its own script"),
    ];
    let words = read_command(reader, fields, "qsub_args", OF_A_NEW_JOB).unwrap_or_default();
    let at = fields.get("qsub_args").at;
    for (option, why) in REFUSED.iter().filter(|(option, _)| words.iter().any(|word| word == option)) {
        reader.error(at, format!("`{option}` cannot be in qsub_args: {why}"));
    }
    if words.iter().any(|word| word.contains("h_rt=")) {
        reader.error(at, "`h_rt` cannot be in qsub_args: use `time_limit`, so that agents know it");
    }
    if !words.is_empty() && !fields.get("submit").is_unset() {
        reader.error(at, "qsub_args would have no effect beside a `submit` of your own");
    }
    words
}

/// None if the key is not set.
fn read_command(reader: &mut Reader, fields: &Fields, key: &str, known: &[&str]) -> Option<Vec<String>> {
    let node = fields.get(key);
    let (words, mut has_placeholder) = (read_words(reader, key, node), false);
    for (at, word) in &words {
        for placeholder in BatchCommands::template(word).placeholders().map(ToString::to_string) {
            has_placeholder = true;
            if !known.contains(&placeholder.as_str()) {
                reader.error(
                    *at,
                    format!("unknown placeholder `{placeholder}` in {key}, which takes {}", known.join(", ")),
                );
            } else if placeholder == BatchCommands::AFTER && *word != placeholder {
                reader.error(*at, format!("`{placeholder}` must be a word of its own, not part of `{word}`"));
            }
        }
    }
    let mut words: Vec<_> = words.into_iter().map(|(_, word)| word).collect();
    reader.find_beside_app(words.first_mut()?);
    // Without one, `cancel` might end all of the user's jobs.
    if known == OF_A_KNOWN_JOB && !has_placeholder {
        reader.error(node.at, format!("`{key}` must name the job, with {}", known.join(" or ")));
    }
    Some(words)
}

fn id_pattern(text: &str) -> Result<String, String> {
    match regex::Regex::new(text) {
        Ok(pattern) if pattern.captures_len() > 1 => Ok(text.into()),
        Ok(_) => Err(format!("`{text}` needs a group for the id, as in `Job <([0-9]+)>`")),
        Err(error) => Err(format!("`{text}` is not a regex: {}", error.to_string().lines().last().unwrap_or_default())),
    }
}
