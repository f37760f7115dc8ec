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
