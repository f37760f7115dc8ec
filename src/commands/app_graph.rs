//! `app graph`: an app's modules and the ways between them, for Mermaid or Graphviz.

use super::app::OneApp;
use crate::context::Context;
use crate::output;
use anyhow::Result;
use scalebox_protocol::{ModuleView, ask};

#[derive(clap::Args)]
pub struct AppGraph {
    #[command(flatten)]
    app: OneApp,
    /// The language to draw in
    #[arg(long, value_enum, default_value_t = Language::Mermaid)]
    format: Language,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Language {
    Mermaid,
    Dot,
}

/// From one module to another, by their places in the app, with its label.
type Edge = (usize, usize, String);

impl AppGraph {
    pub fn execute(self, context: &mut Context) -> Result<()> {
        let app = self.app.to_read(context)?;
        let modules = context.client.call(ask::Modules(Some(app)))?;
        // A name may be a keyword of either language, so nodes are numbered and names are only labels.
        let nodes = modules.iter().enumerate().map(|(number, module)| match self.format {
            Language::Mermaid => format!("m{number}[\"{}\"]", module.name),
            Language::Dot => format!("m{number} [label=\"{}\"];", module.name),
        });
        let edges = edges(&modules).into_iter().map(|(from, to, label)| match self.format {
            Language::Mermaid => {
                format!("m{from} {}|\"{label}\"| m{to}", if label == "after" { "-.->" } else { "-->" })
            }
            Language::Dot => {
                format!("m{from} -> m{to} [label=\"{label}\"{}];", if label == "after" { ", style=dashed" } else { "" })
            }
        });
        let lines: String = nodes.chain(edges).map(|line| format!("    {line}\n")).collect();
        let text = match self.format {
            Language::Mermaid => format!("flowchart LR\n{lines}"),
            Language::Dot => format!("digraph {{\n    rankdir=LR;\n    node [shape=box];\n{lines}}}\n"),
        };
        output::write(text.as_bytes())
    }
}

fn edges(modules: &[ModuleView]) -> Vec<Edge> {
    let place = |name: &String| modules.iter().position(|module| module.name == *name);
    let mut edges = Vec::new();
    for (number, module) in modules.iter().enumerate() {
        let sources = module.sources.iter();
        edges.extend(sources.filter_map(|source| Some((place(&source.module)?, number, source.relation.clone()))));
        let mut sinks: Vec<_> = module.sink.iter().chain(&module.declared_sinks).filter_map(place).collect();
        sinks.sort();
        sinks.dedup();
        edges.extend(sinks.into_iter().map(|sink| (number, sink, "emits".into())));
    }
    edges
}
