//! Short ways to run an app to its end and look at its tasks.

use super::Sandbox;
use serde_json::Value;

impl Sandbox {
    /// Writes `app.yaml`, runs it on `input` until it ends with `code`, and gives its tasks.
    #[track_caller]
    pub fn run_app(&self, yaml: &str, input: &str, code: i32) -> Vec<Value> {
        self.app(yaml);
        self.tasks(self.scalebox("run --wait").stdin(input).exits(code).app_id())
    }

    /// The record of the task's last attempt.
    #[track_caller]
    pub fn record(&self, task: u64) -> Value {
        let shown = self.scalebox(format!("task show {task} --json")).json();
        shown["records"].as_array().and_then(|records| records.last()).expect("an attempt").clone()
    }
}

/// `module:body` of each task, sorted.
pub fn routes(tasks: &[Value]) -> Vec<String> {
    let route = |task: &Value| format!("{}:{}", task["module"].as_str().unwrap(), task["body"].as_str().unwrap());
    let mut routes: Vec<_> = tasks.iter().map(route).collect();
    routes.sort();
    routes
}

/// The first task of that module and body.
#[track_caller]
pub fn task<'a>(tasks: &'a [Value], module: &str, body: &str) -> &'a Value {
    let found = tasks.iter().find(|task| task["module"] == module && task["body"] == body);
    found.unwrap_or_else(|| panic!("no task {module}:{body} in {:?}", routes(tasks)))
}
