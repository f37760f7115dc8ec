//! The stores of one thread. They serve seed after seed, since a schema and its statements cost more than most seeds.

use scalebox_engine::Stored;
use scalebox_store::InMemory;

#[derive(Clone)]
pub struct Disks {
    blank: InMemory,
    pub server: InMemory,
    pub receiver: InMemory,
    pub backup: InMemory,
    /// Holds a restored state while the one that it replaces is still read.
    pub restored: InMemory,
}

impl Disks {
    pub fn new() -> Stored<Self> {
        let new = InMemory::new;
        Ok(Self { blank: new()?, server: new()?, receiver: new()?, backup: new()?, restored: new()? })
    }

    pub fn wiped(&self, disk: &InMemory) -> Stored<InMemory> {
        disk.fill_after(None);
        disk.copy_from(&self.blank).map(|()| disk.clone())
    }
}
