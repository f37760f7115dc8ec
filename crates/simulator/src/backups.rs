//! Backups and restores in mid-run. A restore also takes back what the checker knows to have been acknowledged since.

use crate::checks::{Check, Checked};
use crate::faults::Mishap;
use crate::network::Event;
use crate::script::Files;
use crate::server::config;
use crate::workloads::Acknowledged;
use crate::world::World;
use scalebox_engine::{Engine, MILLISECOND, Micros};
use scalebox_model::*;
use scalebox_protocol::*;
use std::collections::BTreeSet;

const RETRY_PAUSE: Micros = 15 * MILLISECOND;
const LONGEST_AGE: Micros = 600 * MILLISECOND;

/// What was so outside the store when the backup was made.
pub struct Backup {
    acknowledged: Vec<Acknowledged>,
    succeeded: BTreeSet<TaskId>,
    signalled: BTreeSet<AttemptId>,
    shared_files: Files,
}

impl World {
    /// Also plans a restore.
    pub fn back_up(&mut self) -> Checked {
        // A user would have to notice that a restore has lost a link or a cluster, which is no part of the model.
        let is_set_up =
            self.provider.is_declared && self.apps.iter().all(|app| app.id.is_some() || !app.plan.is_linked());
        if !is_set_up || !self.server.is_at_rest() {
            self.net.after(RETRY_PAUSE, Event::Mishap(Mishap::Backup));
            return Ok(());
        }
        self.disks.backup.copy_from(&self.server.disk)?;
        self.backup = Some(Backup {
            acknowledged: self.apps.iter().map(|app| app.acknowledged.clone()).collect(),
            succeeded: self.ledger.succeeded.clone(),
            signalled: self.ledger.signalled.clone(),
            shared_files: self.shared_files.clone(),
        });
        self.net.within(LONGEST_AGE, Event::Mishap(Mishap::Restore));
        Ok(())
    }

    /// A backup serves one restore.
    pub fn restore(&mut self) -> Checked {
        if self.backup.is_none() {
            return Ok(());
        }
        let Some(replaced) = self.server.engine.as_ref().filter(|_| self.server.is_at_rest()) else {
            self.net.after(RETRY_PAUSE, Event::Mishap(Mishap::Restore));
            return Ok(());
        };
        let (disk, now) = (&self.disks.restored, self.server.clock(self.net.now));
        disk.copy_from(&self.disks.backup)?;
        let mut restored = Engine::load(Box::new(disk.writer()), config(None), now).map_err(|(_, error)| error)?;
        restored.succeed(replaced)?;
        restored.commit()?;
        // An answer that is still on its way would tell of the state that has gone.
        self.net.lose_all_in_flight();
        self.drop_process("the state is restored");
        self.server.disk.copy_from(&self.disks.restored)?;
        self.load_unaudited(None)?;
        self.take_back_what_followed_the_backup()?;
        if self.server.is_at_rest() { self.audit() } else { Ok(()) }
    }

    fn take_back_what_followed_the_backup(&mut self) -> Checked {
        let backup = self.backup.take().expect("it has just been restored");
        (self.ledger.succeeded, self.ledger.signalled) = (backup.succeeded, backup.signalled);
        self.ledger.has_restored = true;
        // Inputs that were deleted since are the user's to bring back.
        self.shared_files.extend(backup.shared_files);
        for (app, acknowledged) in self.apps.iter_mut().zip(backup.acknowledged) {
            app.acknowledged = acknowledged;
        }
        self.end_streams();
        self.provider.note_restore(self.server.process);
        let views = self.query(ask::Apps(None))?;
        for number in 0..self.apps.len() {
            let app = &mut self.apps[number];
            let is_there = views.iter().any(|view| view.name == app.plan.spec.name);
            match app.id {
                Some(id) if app.is_deleted => self.ask(number, Change::DeleteApp { app: id }),
                Some(id) if !is_there && app.acknowledged.exists => {
                    return Err(Check::Durable.violated(format!("app {id} was in the backup, and is gone")));
                }
                Some(_) if !is_there => {
                    app.id = None;
                    self.net.count("a restore loses an app");
                    self.submit(number);
                }
                _ => {}
            }
        }
        Ok(())
    }
}
