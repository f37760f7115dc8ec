//! What happens to hosts and their slots.

use super::*;

pub fn full_disk() -> Wait {
    let (free_bytes, reserved_bytes, needed_bytes, holders) = Default::default();
    Wait::FreeSpace { dir: "/scratch".into(), free_bytes, reserved_bytes, needed_bytes, limit_bytes: 1 << 30, holders }
}

impl Scenario {
    pub fn host(&mut self, name: &str) -> &mut Host {
        self.hosts.get_mut(name).unwrap_or_else(|| panic!("there is no host {name}"))
    }

    /// Takes a host in the form of [`Scenario::new`]. A value that is no number is a label.
    pub fn join(&mut self, description: &str) {
        let mut words = description.split_whitespace();
        let name = words.next().unwrap();
        let mut identity = Hello {
            name: name.into(),
            cluster: LOCAL_CLUSTER.into(),
            address: format!("10.0.0.{}", self.hosts.len()),
            machine: self.next_id(),
            boot: 1,
            resources: [(CPU.into(), Amount::ONE)].into(),
            ..Hello::default()
        };
        for (key, value) in words.map(|word| word.split_once('=').unwrap()) {
            match value.parse() {
                Ok(amount) => _ = identity.resources.insert(key.into(), amount),
                Err(_) => _ = identity.labels.insert(key.into(), value.into()),
            }
        }
        self.hosts.insert(name.into(), Host { identity, ..Host::default() });
        self.reconnect(name);
    }

    /// The host's agent is one with a time limit, and has all of this time before it.
    pub fn give_lifetime(&mut self, host: &str, seconds: u64) {
        self.host(host).identity.time_left = Some(TimeLeft { seconds: seconds as f64, of_seconds: seconds as f64 });
        self.reconnect(host);
    }

    /// The host still hears the server and works on, but nothing that it sends arrives until it reconnects.
    pub fn go_silent(&mut self, host: &str) {
        self.host(host).is_silent = true;
    }

    /// The connection breaks, and both ends know it.
    pub fn disconnect(&mut self, host: &str) {
        let peer = self.host(host).peer.expect("the host is connected");
        self.host(host).disconnect();
        self.input(Input::Gone(peer));
    }

    pub fn reconnect(&mut self, host: &str) {
        let peer = PeerId(self.next_id());
        self.host(host).connect(peer);
        self.settle();
    }

    /// The agent dies with all its processes, and a new one joins from the same disk.
    pub fn restart_agent(&mut self, host: &str) {
        self.host(host).end_processes();
        self.reconnect(host);
    }

    pub fn reboot(&mut self, host: &str) {
        self.host(host).identity.kernel.push('+');
        self.restart_agent(host);
    }

    /// The agent ends its processes and says goodbye, as after TERM.
    pub fn stop_agent(&mut self, host: &str) {
        self.host(host).end_processes();
        self.host(host).send(FromAgent::Goodbye);
        self.settle();
    }

    /// The host and its processes go away for good. If it holds vtasks, the host timeout passes.
    pub fn lose(&mut self, host: &str) {
        self.stop_agent(host);
        if self.host_status(host) == HostStatus::Away {
            self.advance(HOST_TIMEOUT);
        }
    }

    pub fn host_status(&mut self, name: &str) -> HostStatus {
        let Reply::Hosts(hosts) = self.query(Query::Hosts) else { panic!("no list of hosts") };
        hosts.iter().find(|host| host.name == name).unwrap_or_else(|| panic!("there is no host {name}")).status
    }

    /// From now on the host's new slots stay in their set-up until [`Scenario::bring_up`].
    pub fn delay_slots(&mut self, host: &str) {
        self.host(host).delays_slots = true;
    }

    pub fn bring_up(&mut self, slot: &str) {
        let (host, runner) = self.find_slot(slot, |slot| !slot.is_up);
        host.bring_up(runner);
        self.settle();
    }

    /// Ends the module's newest slot on the host, with whatever runs in it.
    pub fn end_slot(&mut self, slot: &str, end: SlotEnd) {
        let (host, runner) = self.find_slot(slot, |_| true);
        host.end_slot(runner, end);
        self.settle();
    }

    pub fn kill_slot(&mut self, slot: &str) {
        self.end_slot(slot, SlotEnd::Died("killed".into()));
    }

    /// The module's slots on the host give back each task that they are offered, because `check.sh` says no.
    pub fn fail_check(&mut self, slot: &str) {
        self.close_gate(slot, Wait::Check { code: 1, output: String::new() });
    }

    /// The same, because of `free_space_gb`.
    pub fn fill_disk(&mut self, slot: &str) {
        self.close_gate(slot, full_disk());
    }

    /// Only the slot of this running task says that its disk is full.
    pub fn fill_disk_under(&mut self, body: &str) {
        let (host, runner) = self.find_run(body);
        self.send_from(&host, FromAgent::Gate(runner, Some(full_disk())));
    }

    /// From now on the host does not give a retried vtask its reservation back by itself.
    pub fn lack_space(&mut self, host: &str) {
        self.host(host).lacks_space = true;
    }

    /// What the host's agent was last told of a vtask's space.
    pub fn space(&self, host: &str, dir: VtaskDir) -> Option<VtaskSpace> {
        self.hosts[host].vtask_dirs[&dir]
    }

    pub fn send_from(&mut self, host: &str, message: FromAgent) {
        self.host(host).send(message);
        self.settle();
    }

    fn close_gate(&mut self, slot: &str, wait: Wait) {
        let (module, host) = slot.split_once('@').unwrap();
        self.host(host).closed_gates.insert(module.into(), wait);
    }

    /// The agent announces that a disk has room again. It says nothing of `check.sh`, which the server must ask again.
    pub fn open_gate(&mut self, slot: &str) {
        let (module, host) = slot.split_once('@').unwrap();
        let host = self.host(host);
        if let Some(Wait::FreeSpace { .. }) = host.closed_gates.remove(module) {
            let slots = host.slots.iter().filter(|(_, slot)| slot.spec.module_name == module);
            for runner in slots.map(|(runner, _)| *runner).collect::<Vec<_>>() {
                host.send(FromAgent::Gate(runner, None));
            }
        }
        self.settle();
    }

    fn find_slot(&mut self, name: &str, suits: impl Fn(&host::Slot) -> bool) -> (&mut Host, RunnerId) {
        let (module, host) = name.split_once('@').unwrap();
        let (all, host) = (self.slots(), self.host(host));
        let found = host.slots.values().rfind(|slot| slot.spec.module_name == module && suits(slot));
        let runner = found.unwrap_or_else(|| panic!("there is no such slot {name} among: {all}")).spec.runner;
        (host, runner)
    }
}
