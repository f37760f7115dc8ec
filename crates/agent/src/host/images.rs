//! One pull for all slots that need an image.

use super::jobs::{JobResult, Jobs};
use super::slots::slot_end_for;
use crate::container::{ContainerEngine, Image};
use scalebox_model::AppId;
use scalebox_protocol::SlotEnd;
use std::collections::HashMap;
use std::path::PathBuf;
use std::time::{Duration, Instant};

/// Slots that start within this time share one fetch's result, even a failure.
const ANSWER_LIFE: Duration = Duration::from_secs(2);

type Key = (ContainerEngine, String);

struct Answer {
    time: Instant,
    /// The newest app that is known to be older than the fetch. The image may have been rebuilt for any later one.
    last_app: AppId,
    result: Result<Image, SlotEnd>,
}

pub struct Images {
    dir: PathBuf,
    jobs: Jobs,
    /// The newest app that has asked for any image.
    last_app: AppId,
    /// Each with `last_app` as it was when the fetch began.
    running: HashMap<Key, AppId>,
    answers: HashMap<Key, Answer>,
}

impl Images {
    pub fn new(dir: PathBuf, jobs: Jobs) -> Self {
        Self { dir, jobs, last_app: AppId(0), running: HashMap::new(), answers: HashMap::new() }
    }

    /// None while the image is being fetched: ask again after [`Images::fetched`].
    pub fn get(
        &mut self,
        app: AppId,
        engine: &ContainerEngine,
        image: &str,
        needs_controllers: bool,
    ) -> Option<Result<Image, SlotEnd>> {
        self.last_app = self.last_app.max(app);
        let key = (engine.clone(), image.to_owned());
        let is_enough = |answer: &&Answer| {
            let lacks_controllers = answer.result.as_ref().is_ok_and(|image| image.controllers.is_none());
            answer.time.elapsed() < ANSWER_LIFE && app <= answer.last_app && !(needs_controllers && lacks_controllers)
        };
        if let Some(answer) = self.answers.get(&key).filter(is_enough) {
            return Some(answer.result.clone());
        }
        if !self.running.contains_key(&key) {
            self.running.insert(key.clone(), self.last_app);
            let dir = self.dir.clone();
            self.jobs.start(move || {
                let result = key.0.fetch(&key.1, &dir, needs_controllers);
                let result = result.map_err(|error| slot_end_for(&error.context(format!("image {}", key.1))));
                JobResult::ImageFetched(key, result)
            });
        }
        None
    }

    /// Call it when a container engine does not answer, so that no slot is launched before it answers again.
    pub fn forget_answers(&mut self) {
        self.answers.clear();
    }

    pub fn fetched(&mut self, key: Key, result: Result<Image, SlotEnd>) {
        self.answers.retain(|_, answer| answer.time.elapsed() < ANSWER_LIFE);
        let last_app = self.running.remove(&key).expect("each fetch is listed until it ends");
        self.answers.insert(key, Answer { time: Instant::now(), last_app, result });
    }
}
