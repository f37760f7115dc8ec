//! Tasks with requests of their own.

use super::*;

/// Reads a list such as `a b/cpu=2/mem_gb=4 c@n1/task_max_seconds=10`.
pub fn asking(list: &str) -> Vec<NewTask> {
    let task = |word: &str| {
        let mut parts = word.split('/');
        let mut task = tasks(parts.next().unwrap()).remove(0);
        for (name, value) in parts.map(|part| part.split_once('=').unwrap()) {
            let prefix = if is_request_header(name) { "" } else { RESOURCE_HEADER_PREFIX };
            task.headers.insert([prefix, name].concat(), value.into());
        }
        task
    };
    list.split_whitespace().map(task).collect()
}

impl Scenario {
    pub fn submit_asking(&mut self, modules: &str, list: &str) -> AppId {
        let app = self.submit(modules, "");
        self.add_tasks(app, asking(list));
        app
    }

    /// What the slot of a running task was granted.
    pub fn grant(&self, body: &str) -> Grant {
        let attempt = self.run(body).tasks[0].attempt;
        let mut slots = self.hosts.values().flat_map(|host| host.slots.values());
        slots
            .find(|slot| slot.run.as_ref().is_some_and(|run| run.tasks[0].attempt == attempt))
            .unwrap()
            .spec
            .grant
            .clone()
    }

    /// All that `explain` says of the app.
    pub fn reasons(&mut self, app: AppId) -> String {
        self.waits(app).iter().map(Wait::to_string).collect::<Vec<_>>().join("\n")
    }
}

/// What agents measure of memory that nobody has declared. All amounts are GiB.
impl Scenario {
    pub fn finish_using(&mut self, body: &str, memory: f64) {
        self.end(body, |report| report.memory_used = Amount::from_f64(memory));
    }

    /// The running task has grown to this much, on a host that has nothing else in its memory.
    pub fn grow_to(&mut self, body: &str, memory: f64) {
        let (host, runner) = self.find_run(body);
        let total = self.hosts[&host].identity.resources[MEMORY];
        let whole = HostMemory { total, room: total, has_other_tasks: false };
        self.host(&host).send(FromAgent::Memory { host: whole, tasks: vec![(runner, Amount::from_f64(memory))] });
        self.settle();
    }

    /// Other work leaves only this much of the host's memory.
    pub fn leave_memory(&mut self, host: &str, room: f64, has_other_tasks: bool) {
        let total = self.hosts[host].identity.resources[MEMORY];
        let whole = HostMemory { total, room: Amount::from_f64(room), has_other_tasks };
        self.host(host).send(FromAgent::Memory { host: whole, tasks: Vec::new() });
        self.settle();
    }

    /// What `app show` gives for the app's first module.
    pub fn learned(&mut self, app: AppId) -> Option<f64> {
        let Reply::Apps(apps) = self.query(Query::Apps(Some(app))) else { panic!("no list of apps") };
        apps[0].requests.first()?.learned_mem_gb.map(Amount::as_f64)
    }
}
