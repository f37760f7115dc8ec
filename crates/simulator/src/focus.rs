//! The parts of the simulation that only some seeds have.

/// Gives every seed something that is otherwise rare.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Focus {
    /// Stages that compete for resources, and a bad host or slot.
    Quarantine,
    /// Gangs and single tasks with time limits, which compete for the same hosts.
    Gangs,
    /// Vtasks that tasks leave, and hosts that die.
    Recovery,
    /// Many node-local vtasks, and one host that fails every task of one of their stages.
    Sick,
    /// The same vtasks, and one host whose runs are slow or hang.
    Slow,
    /// The same under a small quota, with bad inputs and one host whose disk fills.
    FullDisk,
    /// Start tasks that are overwritten while they and their follow-on tasks count.
    Overwrite,
    /// Tasks that depend on others, and some that are run again.
    Graphs,
    /// Resident scripts with several tasks in flight.
    Residents,
    /// Start tasks that arrive through input streams.
    Streams,
    /// Tasks that go to another server.
    Links,
    /// Tasks with declared outputs, which several apps want at once.
    Files,
    /// Tasks that start apps, and wait for them.
    Nesting,
    Restore,
    Slurm,
    /// Short batch jobs, runs that take a good part of one, and a bad node.
    Allocations,
    /// A batch system behind the user's own commands, whose queue cannot be listed.
    Commands,
    Ssh,
    /// Equal apps with long backlogs for the same CPUs.
    Fairness,
    /// Runs that keep one host busy for long, while others are idle.
    Waiting,
    /// Up to 50 hosts and 50 apps.
    Large,
}

impl Focus {
    pub const ALL: [Self; 21] = [
        Self::Quarantine,
        Self::Gangs,
        Self::Recovery,
        Self::Sick,
        Self::Slow,
        Self::FullDisk,
        Self::Overwrite,
        Self::Graphs,
        Self::Residents,
        Self::Streams,
        Self::Links,
        Self::Files,
        Self::Nesting,
        Self::Restore,
        Self::Slurm,
        Self::Allocations,
        Self::Commands,
        Self::Ssh,
        Self::Fairness,
        Self::Waiting,
        Self::Large,
    ];

    /// Whether one host is alive but unwell, and every good item must end before the operator comes.
    pub(crate) fn is_unattended(self) -> bool {
        matches!(self, Self::Sick | Self::Slow | Self::FullDisk)
    }

    /// As the command line takes it.
    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}
