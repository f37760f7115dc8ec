//! `--graph FILE`: an explicit graph, checked whole before any of it is sent.

use crate::client::Client;
use crate::new_tasks::Template;
use anyhow::{Context as _, Result, anyhow};
use scalebox_model::{Graph, NewTask, decoded, limits};
use scalebox_protocol::{UsualSecondsOf, ask};
use std::collections::BTreeMap;
use std::io::Read;
use std::path::Path;

/// `modules` are the names that a line may give.
pub fn read_graph(path: &Path, template: &Template, modules: &[String]) -> Result<Graph> {
    let (mut bytes, name) =
        (Vec::new(), if path == "-" { "standard input".into() } else { path.display().to_string() });
    let most = limits::GRAPH_BYTES;
    let read = match path == "-" {
        true => std::io::stdin().take(most + 1).read_to_end(&mut bytes),
        false => std::fs::File::open(path).and_then(|file| file.take(most + 1).read_to_end(&mut bytes)),
    };
    let text = read.and_then(|_| decoded(&bytes)).with_context(|| format!("cannot read {name}"))?;
    anyhow::ensure!(bytes.len() as u64 <= most, "{name} is past the limit of {most} bytes for a graph");
    let prepare = |task| match template.apply(task)? {
        NewTask { module: Some(module), .. } if !modules.contains(&module) => {
            Err(format!("the app has no module `{module:.100}`, only {}", modules.join(", ")))
        }
        task => Ok(task),
    };
    Graph::read(&text, prepare).map_err(|error| anyhow!("{name}, {error}"))
}

/// The graph's tasks, with the paths ahead of them. The server knows how long those with no estimate usually take.
pub fn ranked(graph: Graph, app: UsualSecondsOf, client: &mut Client) -> Result<Vec<NewTask>> {
    let usual: BTreeMap<_, _> = match graph.lacks_estimates() {
        true => client.call(ask::UsualSeconds(app))?.into_iter().collect(),
        false => BTreeMap::new(),
    };
    Ok(graph.into_tasks(|module| usual.get(&module.map(String::from)).copied()))
}
