//! What a test can see: the hosts' side directly, and the server's side through requests.

use super::*;

fn sorted(words: impl Iterator<Item = String>) -> String {
    let mut words: Vec<_> = words.collect();
    words.sort();
    words.join(" ")
}

impl Scenario {
    /// What runs on the hosts, as in `a@h0 b@n1`.
    pub fn running(&self) -> String {
        sorted(self.runs().map(|(host, _, run)| format!("{}@{host}", run.body())))
    }

    /// The runs that were told to stop, in the same form.
    pub fn stopping(&self) -> String {
        let stopping = self.runs().filter(|(.., run)| run.stop_cause.is_some());
        sorted(stopping.map(|(host, _, run)| format!("{}@{host}", run.body())))
    }

    /// The tasks that wait in slots, in the same form.
    pub fn prefetched(&self) -> String {
        sorted(self.all_slots().flat_map(|(host, slot)| slot.waiting.iter().map(move |t| format!("{}@{host}", t.body))))
    }

    /// The body of every run so far, in the order of their starts.
    pub fn started(&self) -> String {
        self.starts.join(" ")
    }

    /// The slots that are starting or up, as in `work@h0 work@h0`.
    pub fn slots(&self) -> String {
        sorted(self.all_slots().map(|(host, slot)| format!("{}@{host}", slot.spec.module_name)))
    }

    /// Every slot that was ever started, in the same form.
    pub fn slots_started(&self) -> String {
        let hosts = self.hosts.iter();
        sorted(hosts.flat_map(|(name, host)| host.slots_started.iter().map(move |module| format!("{module}@{name}"))))
    }

    fn all_slots(&self) -> impl Iterator<Item = (&String, &host::Slot)> {
        self.hosts.iter().flat_map(|(name, host)| host.slots.values().map(move |slot| (name, slot)))
    }

    /// What the host of a running task was told of it.
    pub fn assignment(&self, body: &str) -> Assignment {
        self.run(body).tasks[0].clone()
    }

    /// All that the host was told to delete.
    pub fn cleaned(&self, host: &str) -> &[Cleanup] {
        &self.hosts[host].cleaned
    }

    /// Reads from the store alone, so it brings no app back from the archive.
    fn read(&self, read: Read) -> Reply {
        self.store.reader().read(read, None).unwrap()
    }

    fn tasks_of(&self, app: AppId) -> Vec<TaskView> {
        let filter = TaskFilter { app, ..TaskFilter::default() };
        let reply = self.read(Read::Tasks { filter, after: TaskId(0), limit: 1_000 });
        let Reply::Tasks(tasks) = reply else { panic!("{reply:?}") };
        tasks
    }

    /// The one task, of any app, that has this body.
    pub fn task(&mut self, body: &str) -> TaskView {
        let Reply::Apps(apps) = self.query(Query::Apps(None)) else { panic!("no list of apps") };
        let tasks = apps.iter().flat_map(|app| self.tasks_of(app.id));
        let mut found: Vec<_> = tasks.filter(|task| task.body == body.into()).collect();
        assert_eq!(found.len(), 1, "the number of tasks with the body {body}");
        found.remove(0)
    }

    /// The bodies of the tasks that the store has of the app.
    pub fn stored(&self, app: AppId) -> String {
        sorted(self.tasks_of(app).iter().map(|task| task.body.to_string()))
    }

    /// The app's line in a list, which brings it back from no archive.
    pub fn listed(&mut self, app: AppId) -> Option<AppView> {
        let Reply::Apps(apps) = self.query(Query::Apps(None)) else { panic!("no list of apps") };
        apps.into_iter().find(|view| view.id == app)
    }

    /// How many of the app's tasks ran last on the host.
    pub fn count_on(&self, app: AppId, host: &str) -> usize {
        self.tasks_of(app).iter().filter(|task| task.host.as_deref() == Some(host)).count()
    }

    pub fn status(&mut self, body: &str) -> TaskStatus {
        self.task(body).status
    }

    /// How the task's recorded attempts ended, and where, as in `exit1@h0 lost@n1 ok@h0`.
    pub fn history(&mut self, body: &str) -> String {
        let task = self.task(body).id;
        let Reply::Task(_, attempts) = self.read(Read::Task(task)) else { panic!("no task") };
        let describe = |attempt: &AttemptView| match (attempt.cause, attempt.code) {
            (Cause::Exit, 0) => format!("ok@{}", attempt.host),
            (Cause::Exit, code) => format!("exit{code}@{}", attempt.host),
            (cause, _) => format!("{cause}@{}", attempt.host),
        };
        attempts.iter().map(describe).collect::<Vec<_>>().join(" ")
    }

    /// The app's counts of tasks, as in `2 succeeded, 1 ready`.
    pub fn counts(&mut self, app: AppId) -> String {
        let counts: Counts = self.progress(app).modules.iter().map(|module| module.tasks).sum();
        let present = counts.by_status().into_iter().filter(|(_, count)| *count > 0);
        present.map(|(status, count)| format!("{count} {status}")).collect::<Vec<_>>().join(", ")
    }

    /// What `app wait` goes by.
    pub fn progress(&mut self, app: AppId) -> Progress {
        let Reply::Progress(progress) = self.query(Query::Watch { app, seen: None }) else { panic!("no progress") };
        progress
    }

    pub fn explain(&mut self, app: AppId) -> Explanation {
        let reply = self.query(Query::Explain { app: Some(app), module: None, task: None });
        let Reply::Explanation(explanation) = reply else { panic!("{reply:?}") };
        explanation
    }

    /// The reasons that `explain` gives.
    pub fn waits(&mut self, app: AppId) -> Vec<Wait> {
        self.explain(app).waiting.into_iter().map(|waiting| waiting.reason).collect()
    }

    pub fn semaphore(&mut self, app: AppId, name: &str) -> i64 {
        let query = SharedQuery::Semaphore { scope: Scope::App(app), name: name.into(), auto_create: false };
        let Reply::Number(value) = self.query(Query::Shared(query)) else { panic!("no number") };
        value
    }

    /// The vtask of which the task is a member.
    pub fn vtask(&mut self, body: &str) -> VtaskView {
        let vtask = self.task(body).vtask_id.unwrap_or_else(|| panic!("{body} is in no vtask"));
        let Reply::Vtasks(mut vtasks) = self.read(Read::Vtask(vtask)) else { panic!("no vtask") };
        vtasks.remove(0)
    }

    /// How many records of this kind the store has.
    pub fn documents(&self, kind: &str) -> usize {
        scalebox_engine::Store::documents(&self.store.writer(), kind).unwrap().len()
    }

    /// The texts of the events with this tag.
    pub fn events(&self, tag: &str) -> Vec<String> {
        let reply = self.read(Read::Events { app: None, task: None, after: 0 });
        let Reply::Events(events) = reply else { panic!("{reply:?}") };
        events.into_iter().filter(|event| event.tag == tag).map(|event| event.text).collect()
    }
}
