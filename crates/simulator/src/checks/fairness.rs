//! Fair shares in a contest, judged from the scripts that agents start.
//!
//! Time is counted as the running time that the apps get, so an outage, in which none gets any, changes nothing.

use super::{Check, Checked, ensure};
use crate::network::Network;
use crate::workloads::{App, Contest};
use scalebox_engine::{MILLISECOND, Micros};

pub struct Shares {
    contest: Contest,
    apps: Vec<Share>,
}

#[derive(Clone, Default)]
struct Share {
    started: u64,
    /// Its starts in this window. None if it had no backlog when the window began.
    in_window: Option<u64>,
    /// The starts of other apps since it last started a task, or had none to start.
    passed_over: u64,
}

impl Shares {
    pub fn new(contest: Contest) -> Self {
        Self { apps: vec![Share::default(); contest.apps()], contest }
    }

    /// The running time of this many tasks, for each of the places where they run.
    fn time_of(&self, starts: u64) -> Micros {
        starts * self.contest.task_time / self.contest.width
    }

    pub fn note_start(&mut self, net: &mut Network, apps: &[App], starter: usize) -> Checked {
        let own = &mut self.apps[starter];
        (own.started, own.in_window) = (own.started + 1, own.in_window.map(|starts| starts + 1));
        let mut joins_window = Vec::new();
        for (number, app) in apps.iter().enumerate() {
            // A task that runs twice counts twice, which only makes the backlog seem shorter.
            let share = &mut self.apps[number];
            let unstarted = (app.acknowledged.starts as u64).saturating_sub(share.started);
            share.passed_over = if number == starter || unstarted == 0 { 0 } else { share.passed_over + 1 };
            if number < self.contest.equals && unstarted >= self.contest.backlog() {
                joins_window.push(number);
            } else {
                share.in_window = None;
            }
            let waited = self.time_of(self.apps[number].passed_over);
            ensure!(
                waited <= self.contest.longest_wait(),
                Check::BoundedWait,
                "app number {number} has started nothing while others ran for {} ms on each CPU",
                waited / MILLISECOND
            );
        }
        let counts: Vec<_> = self.apps.iter().filter_map(|share| share.in_window).collect();
        let total: u64 = counts.iter().sum();
        let is_over = self.time_of(total) >= self.contest.window();
        if is_over && counts.len() > 1 {
            net.count("a window of fair shares is judged");
            let has_half_its_share = |starts: &u64| 2 * starts * counts.len() as u64 >= total;
            ensure!(counts.iter().all(has_half_its_share), Check::Fair, "equal apps have started {counts:?} tasks");
        }
        // An app that has just come gets a window in which it takes part from the start.
        if is_over || joins_window.len() > counts.len() {
            joins_window.into_iter().for_each(|number| self.apps[number].in_window = Some(0));
        }
        Ok(())
    }
}
