//! The two commands, from CSV text to answers.

mod brute_force;
mod files;
mod plan;
mod simulate;

use clap::Parser;
use scalebox_capacity::Workload;
use serde_json::Value;
use std::path::PathBuf;

const THREE_HOSTS: &str = "name,cpu,mem_gb,label.zone\na,4,8,z1\nb,4,8,z1\nc,4,8,z1\n";

#[derive(Parser)]
enum Command {
    Plan(scalebox_capacity::plan::Args),
    Simulate(scalebox_capacity::simulate::Args),
}

struct Files(tempfile::TempDir);

impl Files {
    fn new(hosts: &str, requests: &str) -> Self {
        let files = Self(tempfile::tempdir().unwrap());
        files.write("hosts.csv", hosts);
        files.write("requests.csv", requests);
        files
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write(&self, name: &str, text: &str) {
        std::fs::write(self.path(name), text).unwrap();
    }

    fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.path(name)).unwrap()
    }

    fn workload(&self) -> anyhow::Result<Workload> {
        Workload::read(&self.path("hosts.csv"), &self.path("requests.csv")).map(|(workload, _)| workload)
    }

    /// Runs a command line, in which file names are those of this folder.
    fn run(&self, line: &str) -> Value {
        let line = format!("scalebox {line} --hosts hosts.csv --requests requests.csv --out out.csv");
        let is_file = |word: &str| word.ends_with(".csv") || word.ends_with(".html");
        let words = line.split_whitespace().map(|word| if is_file(word) { self.path(word) } else { word.into() });
        let answer = match Command::parse_from(words) {
            Command::Plan(args) => scalebox_capacity::plan::run(&args, true),
            Command::Simulate(args) => scalebox_capacity::simulate::run(&args, true),
        };
        let answer = answer.unwrap();
        let json: Value = serde_json::from_str(&answer.text).unwrap();
        assert_eq!(answer.failure.as_deref(), json["reason"].as_str());
        json
    }
}

#[track_caller]
fn assert_has(actual: &Value, expected: Value) {
    for (key, value) in expected.as_object().unwrap() {
        assert_eq!(&actual[key], value, "{key} in {actual}");
    }
}
