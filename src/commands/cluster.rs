//! `cluster`.

use super::app_source::{FileOptions, Server};
use super::example;
use super::provision::{self, OneCluster};
use crate::context::{Context, variable};
use crate::exit::not_found;
use crate::output;
use anyhow::{Context as _, Result, ensure};
use scalebox_appfile::DATA_ROOT;
use scalebox_model::{ClusterSpec, LOCAL_CLUSTER, counted};
use scalebox_protocol::ask;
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
        files: Box<FileOptions>,
    },
    /// Start agents on the declared hosts over SSH, and keep them running
    #[command(after_help = example!("scalebox cluster up lab"))]
    Up(OneCluster),
    /// End the agents that `cluster up` started, and remove their files
    #[command(after_help = example!("scalebox cluster down lab"))]
    Down(OneCluster),
    /// Ask the batch system for nodes, which are kept even while they are idle
    #[command(after_help = example!("scalebox cluster allocate hpc --nodes 4"))]
    Allocate {
        #[command(flatten)]
        cluster: OneCluster,
        /// How many more
        #[arg(long, short = 'N', value_name = "COUNT", default_value = "1", value_parser = clap::value_parser!(u32).range(1..))]
        nodes: u32,
    },
    /// Give nodes back to the batch system; their tasks run again elsewhere
    #[command(after_help = example!("scalebox cluster release hpc n2"))]
    Release {
        #[command(flatten)]
        cluster: OneCluster,
        /// Job ids or host names [default: all]
        #[arg(value_name = "JOB")]
        jobs: Vec<String>,
    },
    /// Add another server, to which apps may send tasks; its token comes from $SCALEBOX_JOIN or --join-file
    #[command(after_help = example!("scalebox cluster add-remote archive --join-file archive.token"))]
    AddRemote(super::remote::AddServer),
    /// List clusters
    #[command(visible_alias = "ls", after_help = example!("scalebox cluster list"))]
    List,
    /// Show a cluster
    #[command(after_help = example!("scalebox cluster show local"))]
    Show(Shown),
    #[command(hide = true)]
    Status(Shown),
    /// Print one of a cluster's parameters
    #[command(after_help = example!("scalebox cluster get-parameter --cluster lab data_root"))]
    GetParameter {
        /// The cluster [default: $CLUSTER, else local]
        #[arg(long)]
        cluster: Option<String>,
        name: String,
    },
}

#[derive(clap::Args)]
pub struct Shown {
    /// The cluster [default: local]
    name: Option<String>,
    #[arg(long, hide = true, conflicts_with = "name")]
    cluster: Option<String>,
}

impl Command {
    pub fn execute(self, context: &mut Context) -> Result<()> {
        match self {
            Self::Create { file, files } => {
                let source = files.source(file.as_deref()).context("which file? `scalebox cluster create FILE`")?;
                let clusters = files.read(&source, Server::Start)?.clusters;
                ensure!(!clusters.is_empty(), "the file has no `clusters` section");
                create(clusters, false, context)
            }
            Self::Up(cluster) => cluster.up(context),
            Self::Down(cluster) => cluster.down(context),
            Self::Allocate { cluster, nodes } => cluster.allocate(nodes, context),
            Self::Release { cluster, jobs } => cluster.release(jobs, context),
            Self::AddRemote(add) => add.execute(context),
            Self::List | Self::Status(Shown { name: None, cluster: None }) => {
                let clusters = context.client.call(ask::Clusters)?;
                context.format().list(&clusters, &["name", "head", "data_root", "hosts"])
            }
            Self::Show(Shown { name, cluster }) | Self::Status(Shown { name, cluster }) => {
                context.format().show(&provision::find(context, name.or(cluster).as_deref().unwrap_or(LOCAL_CLUSTER))?)
            }
            Self::GetParameter { cluster, name } => {
                let cluster = cluster.or(variable("CLUSTER")?).unwrap_or(LOCAL_CLUSTER.into());
                let mut view = provision::find(context, &cluster)?;
                let value =
                    DATA_ROOT.contains(&name.as_str()).then_some(view.data_root).or(view.parameters.remove(&name));
                output::line(value.ok_or_else(|| not_found(format!("cluster {cluster} has no parameter `{name}`")))?)
            }
        }
    }
}

pub fn create(clusters: Vec<ClusterSpec>, only_if_idle: bool, context: &mut Context) -> Result<()> {
    if clusters.is_empty() {
        return Ok(());
    }
    let change = ask::CreateClusters { clusters: clusters.clone(), only_if_idle };
    context.change(change)?.iter().for_each(output::note);
    for ClusterSpec { name, hosts, .. } in clusters {
        output::note(format_args!("declared cluster {name} with {}", counted(hosts.len() as u64, "host")));
    }
    Ok(())
}
