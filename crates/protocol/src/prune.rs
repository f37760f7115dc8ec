//! Deleting the apps that have been at rest for long.

use crate::ask::PruneApps;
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

/// A client's way through the pieces.
pub struct Pruning {
    rule: PruneRule,
    next: Option<AppId>,
    pub apps: Vec<PrunedApp>,
}

impl Pruning {
    pub fn new(rule: PruneRule) -> Self {
        Self { rule, next: Some(AppId(0)), apps: Vec::new() }
    }

    /// None once the last piece has been added.
    pub fn request(&self) -> Option<PruneApps> {
        self.next.map(|after| PruneApps { rule: self.rule, after })
    }

    pub fn add(&mut self, piece: Pruned) {
        self.apps.extend(piece.apps);
        self.next = piece.next;
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct PrunedApp {
    pub id: AppId,
    pub name: String,
    pub outcome: AppOutcome,
    pub size_bytes: u64,
}
