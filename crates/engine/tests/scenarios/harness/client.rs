//! What a user asks of the server.

use super::*;
use scalebox_appfile::{Context, read_app_from_text};

/// Reads a list such as `a core:x b@n1`.
pub fn tasks(list: &str) -> Vec<NewTask> {
    let task = |word: &str| {
        let (module, rest) = word.split_once(':').map_or((None, word), |(module, rest)| (Some(module.into()), rest));
        let (body, host) = rest.split_once('@').map_or((rest, None), |(body, host)| (body, Some(host)));
        let headers = host.map(|host| ("to_host".into(), host.into())).into_iter().collect();
        NewTask { module, body: body.into(), headers, ..NewTask::default() }
    };
    list.split_whitespace().map(task).collect()
}

pub fn tasks_with(list: &str, header: &str, value: &str) -> Vec<NewTask> {
    let mut tasks = tasks(list);
    tasks.iter_mut().for_each(|task| _ = task.headers.insert(header.into(), value.into()));
    tasks
}

pub fn create_semaphore(app: AppId, name: &str, value: i64) -> Change {
    let values = vec![(name.into(), value)];
    Change::Shared(SharedChange::CreateSemaphores { scope: Scope::App(app), values, conflict: None })
}

pub fn add_to(app: AppId, name: &str, delta: i64) -> Change {
    Change::Shared(SharedChange::AddToSemaphore {
        scope: Scope::App(app),
        name: name.into(),
        delta,
        auto_create: false,
    })
}

impl Scenario {
    /// Reads an app file, given the inside of its `parameters` and of its `modules`.
    pub fn spec(parameters: &str, modules: &str) -> Box<AppSpec> {
        let mut context = Context::of_process("/home".as_ref(), Vec::new(), |_| Ok("/data".into())).unwrap();
        context.environment.clear();
        context.site_env_files.clear();
        let (text, mut report) = (format!("parameters: {{{parameters}}}\nmodules:\n  {modules}"), Default::default());
        let file = read_app_from_text(&text, &context, &mut report);
        Box::new(file.and_then(|file| file.app).unwrap_or_else(|| panic!("{}", report.render(false))))
    }

    pub fn submit(&mut self, modules: &str, list: &str) -> AppId {
        self.submit_with("", modules, list)
    }

    pub fn submit_with(&mut self, parameters: &str, modules: &str, list: &str) -> AppId {
        let spec = Self::spec(parameters, modules);
        let reply = self.change(Change::CreateApp { spec, tasks: tasks(list), input: None });
        let Reply::Created { app, .. } = reply else { panic!("{reply:?}") };
        app
    }

    pub fn update(&mut self, app: AppId, modules: &str) {
        self.change(Change::UpdateApp { app, spec: Self::spec("", modules) });
    }

    /// Gives how many tasks were new.
    pub fn add(&mut self, app: AppId, list: &str) -> u64 {
        self.add_tasks(app, tasks(list))
    }

    pub fn overwrite(&mut self, app: AppId, list: &str) -> u64 {
        self.add_tasks(app, tasks_with(list, "conflict_action", "OVERWRITE"))
    }

    pub fn add_tasks(&mut self, app: AppId, tasks: Vec<NewTask>) -> u64 {
        let reply = self.change(Change::AddTasks { app, tasks, direct: true });
        let Reply::Added(added) = reply else { panic!("{reply:?}") };
        added.created
    }

    pub fn set_status(&mut self, app: AppId, status: AppStatus) {
        self.change(Change::SetAppStatus { app, status, result: None, reviver: Some(Box::default()) });
    }

    pub fn retry(&mut self, body: &str) {
        let task = self.task(body).id;
        self.change(Change::RetryTasks(TaskSelection::One(task)));
    }

    pub fn retry_all(&mut self, app: AppId, status: TaskStatus) {
        let filter = TaskFilter { app, status: Some(status), ..TaskFilter::default() };
        self.change(Change::RetryTasks(TaskSelection::Matching(filter)));
    }

    pub fn cancel(&mut self, body: &str) {
        let task = self.task(body).id;
        self.change(Change::CancelTasks(TaskSelection::One(task)));
    }

    pub fn change_host(&mut self, host: &str, change: HostChange) {
        self.change(Change::Host { host: host.into(), change });
    }

    pub fn set_cpu_quota(&mut self, project: &str, cpus: u64) {
        let limits = [(CPU.into(), Some(Amount::whole(cpus)))].into();
        self.change(Change::SetQuota { project: project.into(), limits });
    }

    /// The client's connection closes, and later requests come on a new one.
    pub fn hang_up(&mut self) {
        self.input(Input::Gone(self.client));
        self.client = PeerId(self.next_id());
    }

    /// A change that must go through.
    pub fn change(&mut self, change: Change) -> Reply {
        self.ask(Role::Admin, Request::Change(change)).unwrap()
    }

    pub fn query(&mut self, query: Query) -> Reply {
        self.ask(Role::Admin, Request::Query(query)).unwrap()
    }

    pub fn ask(&mut self, role: Role, request: Request) -> Answer {
        let call = self.new_call(request);
        self.send(role, &call)
    }

    /// None while the answer is still to come.
    pub fn try_send(&mut self, call: &Call) -> Option<Answer> {
        self.input(Input::Call(self.client, Role::Admin, call.clone()));
        self.late_answer(call)
    }

    pub fn late_answer(&mut self, call: &Call) -> Option<Answer> {
        self.answers.remove(&call.id)
    }

    pub fn send(&mut self, role: Role, call: &Call) -> Answer {
        self.input(Input::Call(self.client, role, call.clone()));
        self.answers.remove(&call.id).expect("the request is answered")
    }
}
