//! One pull for all slots that need an image.

use super::jobs::{JobResult, Jobs};
use super::slots::slot_end_for;
use crate::container::{ContainerEngine, Image};
use scalebox_protocol::SlotEnd;
use std::collections::HashMap;
use std::path::PathBuf;
use std::time::{Duration, Instant};

/// Slots that start within this time share one fetch's result, even a failure.
const ANSWER_LIFE: Duration = Duration::from_secs(2);

enum Fetch {
    Running,
    Ended(Instant, Result<Image, SlotEnd>),
}

pub struct Images {
    dir: PathBuf,
    jobs: Jobs,
    fetches: HashMap<(ContainerEngine, String), Fetch>,
}

impl Images {
    pub fn new(dir: PathBuf, jobs: Jobs) -> Self {
        Self { dir, jobs, fetches: HashMap::new() }
    }

    /// None while the image is being fetched: ask again after [`Images::fetched`].
    pub fn get(
        &mut self,
        engine: &ContainerEngine,
        image: &str,
        needs_controllers: bool,
    ) -> Option<Result<Image, SlotEnd>> {
        let key = (engine.clone(), image.to_owned());
        let is_enough = |result: &Result<Image, _>| {
            !needs_controllers || !result.as_ref().is_ok_and(|image| image.controllers.is_none())
        };
        match self.fetches.get(&key) {
            Some(Fetch::Running) => return None,
            Some(Fetch::Ended(time, result)) if time.elapsed() < ANSWER_LIFE && is_enough(result) => {
                return Some(result.clone());
            }
            _ => self.fetches.insert(key.clone(), Fetch::Running),
        };
        let dir = self.dir.clone();
        self.jobs.start(move || {
            let result = key.0.fetch(&key.1, &dir, needs_controllers);
            let result = result.map_err(|error| slot_end_for(&error.context(format!("image {}", key.1))));
            JobResult::ImageFetched(key, result)
        });
        None
    }

    /// Call it when a container engine does not answer, so that no slot is launched before it answers again.
    pub fn forget_answers(&mut self) {
        self.fetches.retain(|_, fetch| matches!(fetch, Fetch::Running));
    }

    pub fn fetched(&mut self, key: (ContainerEngine, String), result: Result<Image, SlotEnd>) {
        self.fetches.retain(|_, fetch| !matches!(fetch, Fetch::Ended(time, _) if time.elapsed() > ANSWER_LIFE));
        self.fetches.insert(key, Fetch::Ended(Instant::now(), result));
    }
}
