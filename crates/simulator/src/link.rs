//! A second server that apps send tasks to, and the deliveries on their way. It is a real engine with no hosts.

use crate::checks::{Check, Checked, difference, ensure};
use crate::disks::Disks;
use crate::network::{Event, Network};
use crate::server::config;
use crate::workloads::App;
use crate::world::World;
use scalebox_engine::{Effect, Engine, Input, MILLISECOND, Micros, Now, PeerId, TaskStore};
use scalebox_model::*;
use scalebox_protocol::*;
use scalebox_store::InMemory;

/// The name under which the simulated server knows the receiver.
pub const RECEIVER: &str = "far";
pub const RECEIVING_MODULE: &str = "sink";

const CARRYING_TIME: Micros = 40 * MILLISECOND;
/// How long a copy of a delivery may be held up. Later deliveries overtake it.
const LONGEST_DETOUR: Micros = 800 * MILLISECOND;

pub struct Receiver {
    disk: InMemory,
    engine: Engine,
    faults_left: u32,
}

#[derive(Debug)]
pub enum Step {
    /// With the process that waits for the answer, unless it has given this delivery up.
    Arrives {
        app: AppId,
        delivery: Delivery,
        process: Option<u32>,
    },
    Answered {
        app: AppId,
        last: u64,
        answer: DeliveryAnswer,
        process: u32,
    },
}

fn clock(net: &Network) -> Now {
    Now { monotonic: net.now, wall: WallTime(net.now as i64) }
}

impl Receiver {
    /// None if no app sends to it. It has an app of the same name for each that does.
    pub fn new(net: &mut Network, disks: &Disks, apps: &[App]) -> Checked<Option<Self>> {
        if !apps.iter().any(|app| app.plan.is_linked()) {
            return Ok(None);
        }
        let disk = disks.wiped(&disks.receiver)?;
        let mut receiver = Self { engine: load(net, &disk)?, disk, faults_left: net.rng.u32(..8) };
        for app in apps.iter().filter(|app| app.plan.is_linked()) {
            let cluster = String::from(LOCAL_CLUSTER);
            let sink = ModuleSpec { name: RECEIVING_MODULE.into(), cluster: cluster.clone(), ..ModuleSpec::default() };
            let spec = AppSpec { name: app.plan.spec.name.clone(), cluster, modules: vec![sink], ..AppSpec::default() };
            let create = Change::CreateApp { spec: Box::new(spec), tasks: Vec::new(), input: None };
            let answer = receiver.call(net, Request::Change(create))?;
            ensure!(answer.is_ok(), Check::Answers, "the receiver answered {answer:?}");
        }
        Ok(Some(receiver))
    }

    fn apply(&mut self, net: &mut Network, request: Request) -> Checked {
        let call = Call { id: net.request_id(), request };
        self.engine.apply(clock(net), Input::Call(PeerId(0), Role::Admin, call))?;
        Ok(self.engine.schedule(clock(net))?)
    }

    fn call(&mut self, net: &mut Network, request: Request) -> Checked<Answer> {
        self.apply(net, request)?;
        match self.engine.commit()?.pop() {
            Some(Effect::Send(_, FromServer::Answer(_, answer))) => Ok(answer),
            other => Err(Check::Answers.violated(format!("the receiver gave {other:?}"))),
        }
    }

    /// Whatever it has not committed is lost.
    fn crash(&mut self, net: &Network) -> Checked {
        self.disk.roll_back();
        self.engine = load(net, &self.disk)?;
        Ok(())
    }

    fn has_fault(&mut self, net: &mut Network, what: &'static str) -> bool {
        let has_fault = self.faults_left > 0 && net.one_in(8);
        if has_fault {
            net.count(what);
            self.faults_left -= 1;
        }
        has_fault
    }

    /// The bodies that have arrived from the app of this name, in order.
    fn bodies(&mut self, net: &mut Network, name: &str) -> Checked<Vec<String>> {
        let Ok(Reply::Apps(apps)) = self.call(net, Request::Query(Query::Apps(None)))? else {
            return Err(Check::Answers.violated("the receiver does not list its apps"));
        };
        let app = apps.iter().find(|app| app.name == name).expect("it was created at the start").id;
        let (store, mut bodies) = (self.disk.writer(), Vec::new());
        for (task, ..) in store.scan_tasks(app, TaskId(0), usize::MAX)? {
            bodies.extend(store.task(task)?.map(|task| task.body.to_string()));
        }
        bodies.sort();
        Ok(bodies)
    }
}

fn load(net: &Network, disk: &InMemory) -> Checked<Engine> {
    let config = scalebox_engine::Config { apps_kept_in_memory: usize::MAX, ..config(None) };
    Ok(Engine::load(Box::new(disk.writer()), config, clock(net)).map_err(|(_, error)| error)?)
}

fn last_of(delivery: &Delivery) -> u64 {
    delivery.first + delivery.tasks.len() as u64 - 1
}

fn broken_link() -> DeliveryAnswer {
    Err(RefusalKind::Unreachable.because("the link broke"))
}

impl World {
    pub fn send_delivery(&mut self, app: AppId, delivery: Delivery) {
        let (net, process) = (&mut self.net, self.server.process);
        let receiver = self.receiver.as_mut().expect("only an app with a link sends");
        net.count("a delivery is sent");
        if receiver.has_fault(net, "a delivery comes late, or twice") {
            let copy = Step::Arrives { app, delivery: delivery.clone(), process: None };
            net.within(LONGEST_DETOUR, Event::Link(copy));
        }
        let step = match receiver.has_fault(net, "a delivery is lost") {
            true => Step::Answered { app, last: last_of(&delivery), answer: broken_link(), process },
            false => Step::Arrives { app, delivery, process: Some(process) },
        };
        net.within(CARRYING_TIME, Event::Link(step));
    }

    pub fn carry(&mut self, step: Step) -> Checked {
        match step {
            Step::Arrives { app, delivery, process } => {
                let (net, receiver) = (&mut self.net, self.receiver.as_mut().expect("only an app with a link sends"));
                let last = last_of(&delivery);
                let request = Request::Change(Change::Remote(RemoteChange::Deliver(delivery)));
                let mut answer = broken_link();
                if receiver.has_fault(net, "the receiver crashes") {
                    receiver.apply(net, request)?;
                    receiver.crash(net)?;
                } else {
                    let given = receiver.call(net, request)?;
                    ensure!(given == Ok(Reply::Texts(Vec::new())), Check::Once, "a delivery got {given:?}");
                    if !receiver.has_fault(net, "a delivery's answer is lost") {
                        answer = FromReply::from_answer(given);
                    }
                }
                if let Some(process) = process {
                    net.within(CARRYING_TIME, Event::Link(Step::Answered { app, last, answer, process }));
                }
                Ok(())
            }
            Step::Answered { app, last, answer, process } if process == self.server.process => {
                self.serve(Input::Delivered { app, server: RECEIVER.into(), last, answer })
            }
            Step::Answered { .. } => Ok(()),
        }
    }

    /// When all is done, each task that an app has sent has arrived once.
    pub fn check_arrivals(&mut self) -> Checked {
        let Some(receiver) = &mut self.receiver else { return Ok(()) };
        for plan in self.apps.iter().filter(|app| app.plan.is_linked() && !app.is_deleted).map(|app| &app.plan) {
            let (arrived, sent) = (receiver.bodies(&mut self.net, &plan.spec.name)?, &plan.remote_tasks);
            let (surplus, missing) = (difference(&arrived, sent), difference(sent, &arrived));
            ensure!(arrived == *sent, Check::Once, "over a link, {surplus:?} came too often and {missing:?} never");
        }
        Ok(())
    }
}
