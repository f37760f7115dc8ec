//! Tasks for apps on other servers. They leave through a durable outbox, one numbered stream per app and server, with
//! one delivery in flight. The receiver stores how far each stream has come with the tasks themselves, so a delivery
//! that is repeated adds nothing.
//!
//! A state that goes back, to a backup or a replica that lagged, gives numbers a second time. It can do so only when it
//! is loaded, so the tasks added after each load are a round of their own, and the receiver keeps rounds apart.

mod receive;

pub(crate) use receive::Inflow;

use crate::state::timers::Timer;
use crate::tasks::{FROM_MODULE, List, Plan, Source, hash_given, occurrence};
use crate::{Effect, Engine, Handled, MILLISECOND, SECOND, Stored, back_off};
use scalebox_model::*;
use scalebox_protocol::*;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// A header that exists only between two servers: the occurrence of a task that the sender has counted.
pub(crate) const OCCURRENCE: &str = "remote_occurrence";

const TASKS_PER_DELIVERY: usize = 2_000;
const BYTES_PER_DELIVERY: usize = 1 << 20;

#[derive(Serialize, Deserialize)]
pub(crate) struct Link {
    to: RemoteApp,
    stream: u64,
    /// By the number of their first task.
    #[serde(default)]
    rounds: BTreeMap<u64, u64>,
    /// The same for the input stream that tasks belong to, if any. The receiver counts a stream's equal lines.
    #[serde(default)]
    lists: BTreeMap<u64, Option<u64>>,
    added: u64,
    delivered: u64,
    refused: u64,
    first_refusal: Option<String>,
}

impl Link {
    /// The stretch of the next task to deliver, and how many tasks that stretch has left.
    fn next_in<T: Copy + Default>(&self, stretches: &BTreeMap<u64, T>) -> (T, u64) {
        let current = stretches.range(..=self.delivered + 1).next_back().map(|(_, value)| *value);
        let last = stretches.range(self.delivered + 2..).next().map_or(self.added, |(first, _)| first - 1);
        (current.unwrap_or_default(), last - self.delivered)
    }

    fn note_delivered(&mut self, last: u64) {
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
    has_round: bool,
    in_flight: bool,
    failures: u32,
    error: Option<String>,
}

/// A task that is planned for the outbox.
pub(crate) struct Outgoing {
    link: (AppId, String),
    task: NewTask,
}

impl Outgoing {
    fn digest(&self) -> [u8; 16] {
        let (module, headers) = (&self.task.module, &self.task.headers);
        let digest = crate::shared::digest(&(&self.link, module, headers.get(FROM_MODULE), &self.task.body));
        headers.get(OCCURRENCE).map_or(digest, |occurrence| crate::shared::digest(&(digest, occurrence)))
    }
}

impl Engine {
    pub(crate) fn change_remote(&mut self, change: RemoteChange) -> Handled<Reply> {
        match change {
            RemoteChange::Deliver(delivery) => return self.receive(delivery),
            RemoteChange::Link { app, server, to, stream } => self.link(app, server, to, stream)?,
            RemoteChange::AddServer { name, token } => {
                check_host_name(&name).map_err(|message| RefusalKind::Invalid.because(message))?;
                self.remotes.insert(name, token);
                self.timers.set(Timer::Deliver, self.now);
            }
        }
        Ok(Reply::Done)
    }

    fn link(&mut self, app: AppId, server: String, to: RemoteApp, stream: u64) -> Handled<()> {
        self.find_app(app)?;
        if !self.remotes.contains_key(&server) {
            let message =
                format!("there is no remote cluster {server}: `scalebox cluster add-remote {server}` adds it");
            return Err(RefusalKind::NotFound.because(message).into());
        }
        let key = (app, server);
        match self.links.get(&key) {
            None => {
                let (rounds, lists, added, delivered, refused, first_refusal) = Default::default();
                self.links.insert(key, Link { to, stream, rounds, lists, added, delivered, refused, first_refusal });
            }
            // What is still in the outbox follows the link to its new app.
            Some(_) => self.links.edit(&key).to = to,
        }
        self.timers.set(Timer::Deliver, self.now);
        Ok(())
    }

    /// None for a task that its vtask sent before a restart.
    pub(crate) fn plan_outgoing(
        &self,
        plan: &mut Plan,
        app: AppId,
        source: &Source,
        server: String,
        mut task: NewTask,
    ) -> Handled<Option<Outgoing>> {
        let link = (app, server);
        if !self.links.contains_key(&link) {
            let (app, server) = link;
            let advice = format!("`scalebox app add-remote --app-id {app} --remote-cluster {server}` makes one");
            return Err(RefusalKind::Invalid
                .because(format!("app {app} has no link to remote cluster {server:.100}: {advice}"))
                .into());
        }
        if source.list == List::Own && !self.apps[&app].live.spec.merges_equal_lines {
            let line = crate::shared::digest(&(&link, &task.module, &task.body, hash_given(&task.headers)));
            let number = self.count_line(plan, source, u128::from_le_bytes(line) as u64, None);
            let occurrence = occurrence(source.task.as_ref().map_or(0, |task| task.extra.occurrence), number.into());
            task.headers.extend((occurrence != 0).then(|| (OCCURRENCE.into(), occurrence.to_string())));
        }
        self.add_origin(source, false, &mut task.headers);
        // A vtask is this server's, as its semaphores are.
        Self::strip_vtask_headers(&mut task.headers);
        if source.slot.is_some() {
            task.headers.insert("from_cluster".into(), self.apps[&app].live.spec.cluster.clone());
        }
        let outgoing = Outgoing { link, task: NewTask { app: None, ..task } };
        Ok((!self.left_before_restart(source, || outgoing.digest())?).then_some(outgoing))
    }

    pub(crate) fn post(&mut self, source: &Source, outgoing: Vec<Outgoing>) -> Stored<()> {
        for outgoing in &outgoing {
            self.note_leaving(source, || outgoing.digest())?;
            let (app, server) = &outgoing.link;
            let has_round = std::mem::replace(&mut self.links.live(&outgoing.link).has_round, true);
            let link = self.links.edit(&outgoing.link);
            link.added += 1;
            link.rounds.extend((!has_round).then_some((link.added, self.wall.0 as u64)));
            let list = if let List::Stream(stream) = source.list { Some(stream) } else { None };
            if list != link.lists.last_key_value().and_then(|(_, last)| *last) {
                link.lists.insert(link.added, list);
            }
            self.store.push_outgoing(
                *app,
                server,
                link.added,
                &postcard::to_stdvec(&outgoing.task).expect("plain data"),
            )?;
            self.apps.live(app).version += 1;
        }
        if outgoing.iter().any(|outgoing| self.links[&outgoing.link].live.failures == 0) {
            self.timers.set(Timer::Deliver, self.now);
        }
        Ok(())
    }

    /// A delivery leaves after the commit, so the receiver never has a task that the sender could forget.
    pub(crate) fn send_deliveries(&mut self) -> Stored<()> {
        let is_due =
            |link: &crate::state::table::Entry<Link, LinkLive>| link.added > link.delivered && !link.live.in_flight;
        for key in self.links.iter().filter(|(_, link)| is_due(link)).map(|(key, _)| key.clone()).collect::<Vec<_>>() {
            let (link, (app, server)) = (&self.links[&key], key.clone());
            let ((round, in_round), (list, in_list)) = (link.next_in(&link.rounds), link.next_in(&link.lists));
            let left = in_round.min(in_list);
            let stored =
                self.store.outgoing(app, &server, TASKS_PER_DELIVERY.min(left as usize), BYTES_PER_DELIVERY)?;
            let tasks = stored.iter().map(|bytes| postcard::from_bytes(bytes)).collect::<Result<_, _>>();
            let tasks =
                tasks.map_err(|error| crate::StoreError(format!("a task in the outbox cannot be read: {error}")))?;
            let delivery =
                Delivery { to: link.to.clone(), stream: link.stream, round, list, first: link.delivered + 1, tasks };
            let token = String::clone(&self.remotes[&server]);
            self.links.live(&key).in_flight = true;
            self.emit(Effect::Deliver { app, server, token, delivery });
        }
        Ok(())
    }

    /// `last` is the number of the delivery's last task.
    pub(crate) fn on_delivered(&mut self, app: AppId, server: String, last: u64, answer: Answer) -> Stored<()> {
        let key = (app, server);
        if !self.links.contains_key(&key) {
            return Ok(());
        }
        self.apps.live(&app).version += 1;
        let live = self.links.live(&key);
        let refusals = match answer {
            Ok(Reply::Texts(refusals)) => refusals,
            failed => {
                let error =
                    failed.err().map_or("it gave an answer of the wrong kind".into(), |refusal| refusal.message);
                self.timers.set_no_later_than(
                    Timer::Deliver,
                    self.now + back_off(50 * MILLISECOND, live.failures, 2 * SECOND),
                );
                (live.in_flight, live.failures, live.error) = (false, live.failures + 1, Some(error));
                return Ok(());
            }
        };
        (live.in_flight, live.failures, live.error) = (false, 0, None);
        self.timers.set(Timer::Deliver, self.now);
        if last <= self.links[&key].delivered {
            return Ok(());
        }
        self.store.drop_outgoing(app, &key.1, last)?;
        self.links.edit(&key).note_delivered(last);
        for (_, why) in refusals {
            let link = self.links.edit(&key);
            link.refused += 1;
            link.first_refusal.get_or_insert_with(|| why.clone());
            self.log(Some(app), "remote", "error", format!("remote cluster {} refused {why}", key.1))?;
        }
        Ok(())
    }

    pub(crate) fn link_views(&self, app: AppId) -> Vec<LinkView> {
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

    pub(crate) fn has_outgoing(&self, app: AppId) -> bool {
        self.apps[&app].status != AppStatus::Cancelled && self.link_views(app).iter().any(|link| link.outbox > 0)
    }

    pub(crate) fn outbox_reasons(&self, app: AppId) -> impl Iterator<Item = Waiting> {
        self.link_views(app).into_iter().filter(|link| link.outbox > 0).map(move |link| Waiting {
            app_id: app,
            module: None,
            tasks: link.outbox,
            hosts: Vec::new(),
            reason: Wait::Outbox { cluster: link.cluster, error: link.error },
        })
    }

    pub(crate) fn remote_problems(&self, app: AppId) -> impl Iterator<Item = String> {
        self.link_views(app).into_iter().filter_map(move |view| {
            let first = self.links[&(app, view.cluster.clone())].first_refusal.as_ref()?;
            Some(format!(
                "remote cluster {} refused {} tasks, which `scalebox event list` shows; first {first}",
                view.cluster, view.refused
            ))
        })
    }

    pub(crate) fn remove_links(&mut self, app: AppId) {
        for view in self.link_views(app) {
            self.links.remove(&(app, view.cluster));
        }
    }
}
