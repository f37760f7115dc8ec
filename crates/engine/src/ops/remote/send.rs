//! Tasks for apps on other servers. They leave through a durable outbox, one numbered stream per app and server, with
//! one delivery in flight. The receiver stores how far each stream has come with the tasks themselves, so a delivery
//! that is repeated adds nothing.
//!
//! A state that goes back, to a backup or a replica that lagged, gives numbers a second time. It can do so only when it
//! is loaded, so the tasks added after each load are a round of their own, and the receiver keeps rounds apart.

use super::receive;
use crate::ops::shared::digest::digest;
use crate::ops::tasks::emit::{List, Source, TaskPlan, hash_given};
use crate::ops::tasks::routing::FROM_MODULE;
use crate::ops::tasks::{identity, routing};
use crate::ops::vtasks::lifecycle;
use crate::state::{
    Effect, Entry, Handled, Link, LinkLive, MILLISECOND, SECOND, State, StoreError, Stored, Timer, back_off,
};
use scalebox_model::*;
use scalebox_protocol::{Delivery, DeliveryAnswer, RefusalKind, RemoteApp, RemoteChange, Reply};

/// A header that exists only between two servers: the occurrence of a task that the sender has counted.
pub(crate) const OCCURRENCE: &str = "remote_occurrence";
const TASKS_PER_DELIVERY: usize = 2_000;
const BYTES_PER_DELIVERY: usize = 1 << 20;

/// A task that is planned for the outbox.
pub(crate) struct Outgoing {
    pub link: (AppId, String),
    pub task: NewTask,
}

impl Outgoing {
    fn digest(&self) -> [u8; 16] {
        let (module, headers) = (&self.task.module, &self.task.headers);
        let hash = digest(&(&self.link, module, headers.get(FROM_MODULE), &self.task.body));
        let hash = if self.task.fields.is_empty() { hash } else { digest(&(hash, &self.task.fields)) };
        headers.get(OCCURRENCE).map_or(hash, |occurrence| digest(&(hash, occurrence)))
    }
}

/// The outbox's stored form. In format 1 it ends before the fields.
fn encode(task: &NewTask) -> Vec<u8> {
    postcard::to_stdvec(&(&task.module, task.app, &task.body, &task.headers, &task.fields)).expect("plain data")
}

fn decode(bytes: &[u8]) -> postcard::Result<NewTask> {
    let ((module, app, body, headers), rest) = postcard::take_from_bytes(bytes)?;
    let fields = if rest.is_empty() { Fields::new() } else { postcard::from_bytes(rest)? };
    Ok(NewTask { module, app, body, headers, fields, after: None })
}

pub(crate) fn change_remote(state: &mut State, change: RemoteChange) -> Handled<Reply> {
    match change {
        RemoteChange::Deliver(delivery) => return receive::receive(state, delivery),
        RemoteChange::Link { app, server, to, stream } => link(state, app, server, to, stream)?,
        RemoteChange::AddServer { name, token } => {
            check_host_name(&name).map_err(|message| RefusalKind::Invalid.because(message))?;
            state.remotes_mut().insert(name, token);
            state.set_timer(Timer::Deliver, state.now());
        }
    }
    Ok(Reply::Done)
}

fn link(state: &mut State, app: AppId, server: String, to: RemoteApp, stream: u64) -> Handled<()> {
    state.find_app(app)?;
    if !state.remotes().contains_key(&server) {
        let message = format!("there is no remote cluster {server}: `scalebox cluster add-remote {server}` adds it");
        return Err(RefusalKind::NotFound.because(message).into());
    }
    let key = (app, server);
    match state.links().get(&key) {
        None => {
            let (rounds, lists, added, delivered, refused, first_refusal) = Default::default();
            state.links_mut().insert(key, Link { to, stream, rounds, lists, added, delivered, refused, first_refusal });
        }
        // What is still in the outbox follows the link to its new app.
        Some(_) => state.links_mut().edit(&key).to = to,
    }
    state.set_timer(Timer::Deliver, state.now());
    Ok(())
}

/// None for a task that its vtask sent before a restart.
pub(crate) fn plan_outgoing(
    state: &State,
    plan: &mut TaskPlan,
    app: AppId,
    source: &Source,
    server: String,
    mut task: NewTask,
) -> Handled<Option<Outgoing>> {
    let link = (app, server);
    if !state.links().contains_key(&link) {
        let (app, server) = link;
        let advice = format!("`scalebox app add-remote --app-id {app} --remote-cluster {server}` makes one");
        return Err(RefusalKind::Invalid
            .because(format!("app {app} has no link to remote cluster {server:.100}: {advice}"))
            .into());
    }
    if task.after.is_some() {
        return Err(RefusalKind::Invalid.because("a task for a remote cluster cannot wait for other tasks").into());
    }
    if source.list == List::Own && !state.app(app).live.spec.merges_equal_lines {
        let line =
            digest(&(&link, &task.module, &task.body, hash_given(&task.headers) ^ identity::hash_fields(&task.fields)));
        let number = identity::count_line(state, plan, source, u128::from_le_bytes(line) as u64, None);
        let occurrence =
            identity::occurrence(source.task.as_ref().map_or(0, |task| task.extra.occurrence), number.into());
        task.headers.extend((occurrence != 0).then(|| (OCCURRENCE.into(), occurrence.to_string())));
    }
    routing::add_origin(state, source, None, &mut task.headers);
    // A vtask is this server's, as its semaphores are.
    routing::strip_vtask_headers(&mut task.headers);
    if source.slot.is_some() {
        task.headers.insert("from_cluster".into(), state.app(app).live.spec.cluster.clone());
    }
    let outgoing = Outgoing { link, task: NewTask { app: None, ..task } };
    Ok((!lifecycle::left_before_restart(state, source, || outgoing.digest())?).then_some(outgoing))
}

pub(crate) fn post(state: &mut State, source: &Source, outgoing: Vec<Outgoing>) -> Stored<()> {
    for outgoing in &outgoing {
        lifecycle::note_leaving(state, source, || outgoing.digest())?;
        let (app, server) = &outgoing.link;
        let has_round = std::mem::replace(&mut state.links_mut().live(&outgoing.link).has_round, true);
        let wall = state.wall();
        let link = state.links_mut().edit(&outgoing.link);
        link.added += 1;
        link.rounds.extend((!has_round).then_some((link.added, wall.0 as u64)));
        let list = if let List::Stream(stream) = source.list { Some(stream) } else { None };
        if list != link.lists.last_key_value().and_then(|(_, last)| *last) {
            link.lists.insert(link.added, list);
        }
        let (number, task) = (link.added, encode(&outgoing.task));
        state.store_mut().push_outgoing(*app, server, number, &task)?;
        state.touch_app(*app);
    }
    if outgoing.iter().any(|outgoing| state.links()[&outgoing.link].live.failures == 0) {
        state.set_timer(Timer::Deliver, state.now());
    }
    Ok(())
}

/// A delivery leaves after the commit, so the receiver never has a task that the sender could forget.
pub(crate) fn send_deliveries(state: &mut State) -> Stored<()> {
    let is_due = |link: &Entry<Link, LinkLive>| link.added > link.delivered && !link.live.in_flight;
    for key in state.links().iter().filter(|(_, link)| is_due(link)).map(|(key, _)| key.clone()).collect::<Vec<_>>() {
        let (link, (app, server)) = (&state.links()[&key], key.clone());
        let ((round, in_round), (list, in_list)) = (link.next_in(&link.rounds), link.next_in(&link.lists));
        let left = in_round.min(in_list);
        let stored = state.store().outgoing(app, &server, TASKS_PER_DELIVERY.min(left as usize), BYTES_PER_DELIVERY)?;
        let tasks = stored.iter().map(|bytes| decode(bytes)).collect::<Result<_, _>>();
        let tasks = tasks.map_err(|error| StoreError(format!("a task in the outbox cannot be read: {error}")))?;
        let delivery =
            Delivery { to: link.to.clone(), stream: link.stream, round, list, first: link.delivered + 1, tasks };
        let token = String::clone(&state.remotes()[&server]);
        state.links_mut().live(&key).in_flight = true;
        state.emit(Effect::Deliver { app, server, token, delivery });
    }
    Ok(())
}

/// `last` is the number of the delivery's last task.
pub(crate) fn on_delivered(
    state: &mut State,
    app: AppId,
    server: String,
    last: u64,
    answer: DeliveryAnswer,
) -> Stored<()> {
    let key = (app, server);
    if !state.links().contains_key(&key) {
        return Ok(());
    }
    state.touch_app(app);
    let live = state.links_mut().live(&key);
    let refusals = match answer {
        Ok(refusals) => refusals,
        Err(refusal) => {
            let pause = back_off(50 * MILLISECOND, live.failures, 2 * SECOND);
            (live.in_flight, live.failures, live.error) = (false, live.failures + 1, Some(refusal.message));
            state.set_timer_no_later_than(Timer::Deliver, state.now() + pause);
            return Ok(());
        }
    };
    (live.in_flight, live.failures, live.error) = (false, 0, None);
    state.set_timer(Timer::Deliver, state.now());
    if last <= state.links()[&key].delivered {
        return Ok(());
    }
    state.store_mut().drop_outgoing(app, &key.1, last)?;
    state.links_mut().edit(&key).note_delivered(last);
    for (_, why) in refusals {
        let link = state.links_mut().edit(&key);
        link.refused += 1;
        link.first_refusal.get_or_insert_with(|| why.clone());
        state.log(Some(app), "remote", "error", format!("remote cluster {} refused {why}", key.1))?;
    }
    Ok(())
}
