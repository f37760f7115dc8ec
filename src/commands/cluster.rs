//! `cluster`.

use super::app_source::{FileOptions, Server};
use super::example;
use crate::client::reply;
use crate::context::Context;
use crate::exit::not_found;
use crate::output::{self, counted};
use anyhow::{Context as _, Result, ensure};
use scalebox_model::{ClusterSpec, LOCAL_CLUSTER};
use scalebox_protocol::{Change, Query};
use std::path::PathBuf;

#[derive(clap::Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Declare the clusters and hosts of a file
    #[command(after_help = example!("scalebox cluster create cluster.yaml"))]
    Create {
        /// A file with a `clusters` section
        #[arg(conflicts_with = "app_file")]
        file: Option<PathBuf>,
        #[command(flatten)]
        files: FileOptions,
    },
    /// Add another server, to which apps may send tasks; its token comes from $SCALEBOX_JOIN or --join-file
    #[command(after_help = example!("scalebox cluster add-remote archive --join-file archive.token"))]
    AddRemote(super::remote::AddServer),
    /// List clusters
    #[command(visible_alias = "ls", after_help = example!("scalebox cluster list"))]
    List,
    /// Show a cluster
    #[command(after_help = example!("scalebox cluster show local"))]
    Show {
        #[arg(default_value = LOCAL_CLUSTER)]
        name: String,
    },
}

impl Command {
    pub fn execute(self, context: &mut Context) -> Result<()> {
        match self {
            Self::Create { file, files } => {
                let source = files.source(file.as_deref()).context("which file? `scalebox cluster create FILE`")?;
                let clusters = files.read(&source, Server::Start)?.clusters;
                ensure!(!clusters.is_empty(), "the file has no `clusters` section");
                create(clusters, context)
            }
            Self::AddRemote(add) => add.execute(context),
            Self::List => {
                let clusters = reply!(context.client.query(Query::Clusters)?, Clusters);
                context.format().list(&clusters, &["name", "head", "data_root", "hosts"])
            }
            Self::Show { name } => {
                let clusters = reply!(context.client.query(Query::Clusters)?, Clusters);
                let cluster = clusters.iter().find(|cluster| cluster.name == name);
                context.format().show(cluster.ok_or_else(|| not_found(format!("there is no cluster `{name}`")))?)
            }
        }
    }
}

pub fn create(clusters: Vec<ClusterSpec>, context: &mut Context) -> Result<()> {
    for cluster in clusters {
        let done = format!("declared cluster {} with {}", cluster.name, counted(cluster.hosts.len() as u64, "host"));
        context.change(Change::CreateCluster(cluster))?;
        output::note(done);
    }
    Ok(())
}
