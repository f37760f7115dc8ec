//! The calls that have no answer yet, and how they become tasks.
//!
//! A call is normally one task. A task costs more than a very quick call does, so when many of those wait, several
//! share one. To learn whether a function is quick, only a window of its calls is sent at first. The window doubles at
//! each tick until the function proves quick, so the server soon sees the whole backlog of any other.

use super::frames::{push_item, task_body};
use scalebox_model::{TaskId, limits};
use std::cell::Cell;
use std::collections::{BTreeMap, HashMap};
use std::rc::{Rc, Weak};

const LEAST_WINDOW: usize = 32;
const WINDOW_PER_SLOT: usize = 4;
const QUICK_CALL_MICROS: u64 = 250;
const SHARED_TASK_MICROS: u64 = 4_000;
const MOST_CALLS_PER_TASK: usize = 1_000;
/// A task takes at most one in so many of the waiting calls, so that the last ones are spread over the workers.
const BACKLOG_SHARE: usize = 16;
/// In base64, and with the function's name, so many bytes fit a body.
const MOST_ITEM_BYTES: usize = (limits::BODY_BYTES - 1_024) / 4 * 3;
const TASKS_PER_REQUEST: usize = 1_000;
const BYTES_PER_REQUEST: usize = 4 << 20;

struct Function {
    name: Vec<u8>,
    pickled: Rc<[u8]>,
    open_tasks: Cell<usize>,
    doublings: Cell<u32>,
    /// What a call of its last task took.
    micros: Cell<Option<u64>>,
    has_answered_since_tick: Cell<bool>,
}

impl Function {
    fn quick_micros(&self) -> Option<u64> {
        self.micros.get().filter(|micros| *micros <= QUICK_CALL_MICROS)
    }
}

pub struct Call {
    pub number: u64,
    function: Rc<Function>,
    /// Its key and its arguments.
    items: Vec<u8>,
    runs_alone: bool,
}

/// One or more calls of one function.
pub struct Task(pub Vec<Call>);

impl Task {
    pub fn body(&self) -> Vec<u8> {
        let (function, mut items) = (&self.0[0].function, Vec::new());
        push_item(&function.pickled, &mut items);
        self.0.iter().for_each(|call| items.extend(&call.items));
        task_body(&function.name, &items)
    }

    pub fn note_time(&self, micros: u64, calls_made: usize) {
        let function = &self.0[0].function;
        function.micros.set(Some(micros / calls_made as u64));
        function.has_answered_since_tick.set(true);
        if function.quick_micros().is_some() {
            function.doublings.set(0);
        }
    }
}

#[derive(Default)]
pub struct Calls {
    /// Otherwise each call is a task.
    may_share: bool,
    slots: usize,
    functions: HashMap<Rc<[u8]>, Weak<Function>>,
    /// By number, which is the order of submission.
    waiting: BTreeMap<u64, Call>,
    tasks: HashMap<TaskId, Task>,
    task_of_call: HashMap<u64, TaskId>,
}

impl Calls {
    pub fn new(may_share: bool) -> Self {
        Self { may_share, ..Self::default() }
    }

    pub fn set_slots(&mut self, slots: usize) {
        self.slots = slots;
    }

    pub fn push(&mut self, number: u64, name: &[u8], function: &[u8], key: &[u8], arguments: &[u8]) {
        let mut items = Vec::with_capacity(key.len() + arguments.len() + 8);
        push_item(key, &mut items);
        push_item(arguments, &mut items);
        let function = self.function(name, function);
        self.waiting.insert(number, Call { number, function, items, runs_alone: !self.may_share });
    }

    fn function(&mut self, name: &[u8], pickled: &[u8]) -> Rc<Function> {
        if let Some(known) = self.functions.get(pickled).and_then(Weak::upgrade) {
            return known;
        }
        if self.functions.len() > 2 * (self.waiting.len() + self.tasks.len()) {
            self.functions.retain(|_, function| function.strong_count() > 0);
        }
        let (name, pickled) = (name.into(), Rc::from(pickled));
        let (open_tasks, doublings, micros, has_answered_since_tick) = Default::default();
        let function = Rc::new(Function { name, pickled, open_tasks, doublings, micros, has_answered_since_tick });
        self.functions.insert(function.pickled.clone(), Rc::downgrade(&function));
        function
    }

    pub fn put_back(&mut self, calls: impl IntoIterator<Item = Call>) {
        self.waiting.extend(calls.into_iter().map(|call| (call.number, call)));
    }

    /// For the calls of a task whose worker has crashed. Running each alone finds the one at fault.
    pub fn put_back_singly(&mut self, task: Task) {
        self.put_back(task.0.into_iter().map(|call| Call { runs_alone: true, ..call }));
    }

    pub fn has_waiting(&self) -> bool {
        !self.waiting.is_empty()
    }

    /// Call it at intervals while calls wait.
    pub fn tick(&mut self) {
        let Some(function) = self.waiting.values().next().map(|call| &call.function) else { return };
        let is_flowing = function.has_answered_since_tick.take() && function.quick_micros().is_some();
        if !is_flowing {
            function.doublings.set((function.doublings.get() + 1).min(u32::BITS));
        }
    }

    /// The tasks for one request. Pass them to [`Self::note_added`] afterwards.
    pub fn next_tasks(&mut self) -> Vec<Task> {
        let (mut tasks, mut bytes) = (Vec::new(), 0);
        while tasks.len() < TASKS_PER_REQUEST
            && bytes < BYTES_PER_REQUEST
            && let Some((task, its_bytes)) = self.next_task()
        {
            tasks.push(task);
            bytes += its_bytes;
        }
        tasks
    }

    fn next_task(&mut self) -> Option<(Task, usize)> {
        let function = self.waiting.values().next()?.function.clone();
        let window = LEAST_WINDOW.max(self.slots * WINDOW_PER_SLOT) << function.doublings.get();
        if function.open_tasks.get() >= window {
            return None;
        }
        function.open_tasks.set(function.open_tasks.get() + 1);
        let in_time = function.quick_micros().map_or(1, |micros| SHARED_TASK_MICROS / micros.max(1)) as usize;
        let most = in_time.min(MOST_CALLS_PER_TASK).min(self.waiting.len() / BACKLOG_SHARE);
        let (_, first) = self.waiting.pop_first()?;
        let mut bytes = function.pickled.len() + first.items.len();
        let mut calls = vec![first];
        while calls.len() < most
            && let Some(next) = self.waiting.first_entry()
            && Rc::ptr_eq(&next.get().function, &function)
            && !(calls[0].runs_alone || next.get().runs_alone)
            && bytes + next.get().items.len() <= MOST_ITEM_BYTES
        {
            bytes += next.get().items.len();
            calls.push(next.remove());
        }
        Some((Task(calls), bytes))
    }

    /// The tasks of one request have ids in a row.
    pub fn note_added(&mut self, first: TaskId, tasks: Vec<Task>) {
        for (id, task) in (first.0..).map(TaskId).zip(tasks) {
            self.task_of_call.extend(task.0.iter().map(|call| (call.number, id)));
            self.tasks.insert(id, task);
        }
    }

    pub fn task_of(&self, call: u64) -> Option<TaskId> {
        self.task_of_call.get(&call).copied()
    }

    pub fn remove_task(&mut self, id: TaskId) -> Option<Task> {
        let task = self.tasks.remove(&id)?;
        task.0.iter().for_each(|call| _ = self.task_of_call.remove(&call.number));
        task.0[0].function.open_tasks.update(|count| count - 1);
        Some(task)
    }

    /// Says whether the call was waiting here, and so in no task.
    pub fn remove_waiting(&mut self, call: u64) -> bool {
        self.waiting.remove(&call).is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn backlog(may_share: bool, count: u64, arguments: &[u8]) -> Calls {
        let mut calls = Calls::new(may_share);
        (0..count).for_each(|number| calls.push(number, b"f", b"function", b"", arguments));
        calls
    }

    /// Gives how many calls each new task has. A task's id is the number of the request's first call, and so on.
    fn send(calls: &mut Calls) -> Vec<usize> {
        let tasks = calls.next_tasks();
        assert!(tasks.iter().all(|task| task.body().len() <= limits::BODY_BYTES));
        let sizes = tasks.iter().map(|task| task.0.len()).collect();
        calls.note_added(TaskId(tasks.first().map_or(0, |task| task.0[0].number)), tasks);
        sizes
    }

    fn answer(calls: &mut Calls, task: u64, micros: u64) {
        calls.remove_task(TaskId(task)).unwrap().note_time(micros, 1);
    }

    #[test]
    fn the_whole_backlog_of_a_slow_or_silent_function_reaches_the_server_singly() {
        let mut calls = backlog(true, 200, b"x");
        assert_eq!([send(&mut calls), send(&mut calls)], [vec![1; 32], vec![]]);
        calls.tick();
        assert_eq!(send(&mut calls), [1; 32]);
        answer(&mut calls, 0, 1_000);
        calls.tick();
        calls.tick();
        assert_eq!(send(&mut calls), [1; 136]);
    }

    #[test]
    fn quick_calls_share_a_task_only_if_many_wait_and_it_is_allowed() {
        let sizes = |may_share, count, arguments: &[u8]| {
            let mut calls = backlog(may_share, count, arguments);
            send(&mut calls);
            answer(&mut calls, 0, 10);
            calls.tick();
            send(&mut calls)
        };
        assert_eq!(sizes(true, 10_000, b"x"), [400]);
        assert_eq!(sizes(true, 1_000, &[0; 30_000]), [3]);
        assert_eq!([sizes(true, 60, b"x"), sizes(false, 10_000, b"x")], [[1]; 2]);
    }

    #[test]
    fn the_calls_of_a_crashed_task_go_first_and_alone() {
        let mut calls = backlog(true, 10_000, b"x");
        send(&mut calls);
        answer(&mut calls, 0, 10);
        send(&mut calls);
        let crashed = calls.remove_task(calls.task_of(40).unwrap()).unwrap();
        calls.put_back_singly(crashed);
        assert_eq!((send(&mut calls), calls.task_of(32), calls.task_of(40)), (vec![1], Some(TaskId(32)), None));
    }
}
