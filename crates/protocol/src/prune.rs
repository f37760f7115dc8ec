//! Deleting the apps that have been at rest for long.

use scalebox_model::{AppId, AppOutcome};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct PruneRule {
    pub older_than_seconds: f64,
    /// Failed apps go too.
    pub failed: bool,
    pub dry_run: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Pruned {
    pub apps: Vec<PrunedApp>,
    /// The `after` of the next piece, unless this is the last.
    pub next: Option<AppId>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct PrunedApp {
    pub id: AppId,
    pub name: String,
    pub outcome: AppOutcome,
    pub size_bytes: u64,
}
