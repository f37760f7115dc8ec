//! The two ends of a stream of tasks between servers.

use super::{State, Table};
use scalebox_model::*;
use scalebox_protocol::{LinkView, RemoteApp};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

#[derive(Serialize, Deserialize)]
pub(crate) struct Link {
    pub to: RemoteApp,
    pub stream: u64,
    /// By the number of their first task.
    #[serde(default)]
    pub rounds: BTreeMap<u64, u64>,
    /// The same for the input stream that tasks belong to, if any. The receiver counts a stream's equal lines.
    #[serde(default)]
    pub lists: BTreeMap<u64, Option<u64>>,
    pub added: u64,
    pub delivered: u64,
    pub refused: u64,
    pub first_refusal: Option<String>,
}

impl Link {
    /// The stretch of the next task to deliver, and how many tasks that stretch has left.
    pub fn next_in<T: Copy + Default>(&self, stretches: &BTreeMap<u64, T>) -> (T, u64) {
        let current = stretches.range(..=self.delivered + 1).next_back().map(|(_, value)| *value);
        let last = stretches.range(self.delivered + 2..).next().map_or(self.added, |(first, _)| first - 1);
        (current.unwrap_or_default(), last - self.delivered)
    }

    pub fn note_delivered(&mut self, last: u64) {
        fn forget_before<T>(stretches: &mut BTreeMap<u64, T>, next: u64) {
            if let Some((&current, _)) = stretches.range(..=next).next_back() {
                *stretches = stretches.split_off(&current);
            }
        }
        self.delivered = last;
        forget_before(&mut self.rounds, last + 1);
        forget_before(&mut self.lists, last + 1);
    }
}

#[derive(Default)]
pub(crate) struct LinkLive {
    pub has_round: bool,
    pub in_flight: bool,
    pub failures: u32,
    pub error: Option<String>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Inflow {
    /// By round, the number of the last task that has arrived.
    pub arrived: BTreeMap<u64, u64>,
    /// What was refused of tasks that the sender may still send again, for when our answer is lost.
    pub refusals: Vec<(u64, String)>,
}

impl State {
    pub fn remotes(&self) -> &Table<String, String> {
        &self.remotes
    }

    pub fn remotes_mut(&mut self) -> &mut Table<String, String> {
        &mut self.remotes
    }

    pub fn links(&self) -> &Table<(AppId, String), Link, LinkLive> {
        &self.links
    }

    pub fn links_mut(&mut self) -> &mut Table<(AppId, String), Link, LinkLive> {
        &mut self.links
    }

    pub fn link_views(&self, app: AppId) -> Vec<LinkView> {
        let links = self.links.range((app, String::new())..).take_while(|((other, _), _)| *other == app);
        let views = links.map(|((_, server), link)| LinkView {
            cluster: server.clone(),
            app: match &link.to {
                RemoteApp::Id(id) => id.to_string(),
                RemoteApp::Named(name) => name.clone(),
            },
            delivered: link.delivered,
            outbox: link.added - link.delivered,
            refused: link.refused,
            error: link.live.error.clone(),
        });
        views.collect()
    }

    pub fn has_outgoing(&self, app: AppId) -> bool {
        self.app(app).status != AppStatus::Cancelled && self.link_views(app).iter().any(|link| link.outbox > 0)
    }

    pub fn remove_links(&mut self, app: AppId) {
        for view in self.link_views(app) {
            self.links.remove(&(app, view.cluster));
        }
    }
}
