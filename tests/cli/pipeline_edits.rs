//! Random pipelines under random edits. After each, the files are those of a clean run, and only tasks with a cause ran.
//!
//! Each task logs a checksum of all that it was given. A clean run in another directory so tells which tasks had a cause.
//! `PIPELINE_SEEDS=100` tries more seeds.

use crate::support::*;
use fastrand::Rng;
use std::collections::{BTreeMap, BTreeSet};

const EDITS: usize = 7;

#[derive(Debug)]
struct Module {
    keys: String,
    fields: BTreeSet<&'static str>,
    followed: Vec<usize>,
    /// The files that it reads besides its members' outputs, as shell words.
    reads: String,
    /// With a short result, different inputs often give the same output.
    result_length: usize,
    version: u32,
}

struct Trial {
    fleet: Fleet,
    rng: Rng,
    modules: Vec<Module>,
    /// Each sample's group and weight.
    rows: BTreeMap<u32, [u32; 2]>,
    /// By output, the checksum of the run that made what is there now.
    made: BTreeMap<String, String>,
}

fn generate(rng: &mut Rng) -> Vec<Module> {
    let module = |keys: &str, fields: BTreeSet<_>, followed, reads: &str, rng: &mut Rng| Module {
        keys: keys.into(),
        fields,
        followed,
        reads: reads.into(),
        result_length: [1, 20][rng.usize(..2)],
        version: 0,
    };
    let mut modules = vec![
        module("for_each: once", [].into(), vec![], "raw/ref", rng),
        module("for_each: {table: t.csv}, inputs: ['raw/{s}']", ["s", "g", "w"].into(), vec![], "$input", rng),
    ];
    for number in 2..rng.usize(5..8) {
        let [first, second] = [rng.usize(1..number), rng.usize(..number)];
        let own = modules[first].fields.clone();
        let (mut keys, mut fields, followed) = match rng.u8(..5) {
            0 if first != second => {
                (format!("from: [m{first}, m{second}]"), &own | &modules[second].fields, vec![first, second])
            }
            1 | 2 if own.contains("g") => (format!("gather: {{from: m{first}, by: [g]}}"), ["g"].into(), vec![first]),
            3 => (format!("gather: {{from: m{first}}}"), [].into(), vec![first]),
            _ => (format!("from: m{first}"), own, vec![first]),
        };
        if rng.u8(..4) == 0 && fields.insert("k") {
            keys += ", for_each: {k: [y, x]}";
        }
        let comes_after = rng.u8(..3) == 0;
        keys += if comes_after { ", after: m0" } else { "" };
        modules.push(module(&keys, fields, followed, if comes_after { "out/m0/it" } else { "" }, rng));
    }
    modules
}

impl Trial {
    fn write_app(&self) {
        let module = |(number, module): (usize, &Module)| {
            let Module { keys, reads, result_length, version, .. } = module;
            let name: String =
                module.fields.iter().filter(|field| **field != "w").map(|field| format!("-{{{field}}}")).collect();
            let fields: String = module.fields.iter().map(|field| format!(" ${field}")).collect();
            let members: String = module.followed.iter().map(|other| format!(" ${{m{other}[@]}}")).collect();
            let run = format!(
                "sum=$( (echo {version} $1{fields}{members}; cat /dev/null {reads}{members}) | cksum | tr -d \" \"); \
                 echo $output $sum >> ran; echo half > $output; \
                 [ ! -e hold-$MODULE_NAME ] || {{ echo > held; while [ -e hold-$MODULE_NAME ]; do sleep 0.02; done; }}; \
                 echo ${{sum:0:{result_length}}} > $output"
            );
            format!("  m{number}: {{{keys}, outputs: ['out/m{number}/it{name}'], run: '{run}'}}\n")
        };
        self.fleet.app(&format!("modules:\n{}", self.modules.iter().enumerate().map(module).collect::<String>()));
        let rows = self.rows.iter().map(|(sample, [group, weight])| format!("s{sample},g{group},{weight}\n"));
        self.fleet.write("t.csv", format!("s,g,w\n{}", rows.collect::<String>()));
    }

    fn add_row(&mut self) {
        let sample = self.rng.u32(..8);
        self.rows.insert(sample, [self.rng.u32(..3), self.rng.u32(..2)]);
        self.fleet.write(format!("raw/s{sample}"), self.rng.u8(..3).to_string());
    }

    fn edit(&mut self) -> String {
        let sample = *self.rng.choice(self.rows.keys()).unwrap();
        let (output, module) =
            (self.rng.choice(self.made.keys()).unwrap().clone(), self.rng.usize(..self.modules.len()));
        let kind = self.rng.u8(..8);
        match kind {
            0 => _ = self.fleet.write(format!("raw/s{sample}"), self.rng.u8(..3).to_string()),
            1 => _ = self.fleet.write("raw/ref", self.rng.u8(..3).to_string()),
            2 => self.add_row(),
            3 if self.rows.len() > 1 => _ = self.rows.remove(&sample),
            4 => self.modules[module].version += 1,
            5 | 6 => {
                self.fleet.shell(&format!("{} {output}", if kind == 5 { "rm" } else { "echo spoilt >" })).ok();
                self.made.remove(&output);
            }
            _ => _ = self.fleet.shell("find raw out -type f -exec touch {} +").ok(),
        }
        format!("edit {kind} (s{sample}, {output}, m{module})")
    }

    /// Starts a run, and ends something of it while a task has written half of its output.
    fn interrupt(&mut self) -> u8 {
        let hold = self.fleet.write(format!("hold-m{}", self.rng.usize(..self.modules.len())), "");
        let app = self.fleet.scalebox("run").app_id();
        let has_ended = || self.fleet.scalebox(format!("app wait --timeout 0.05 {app}")).run().code == 0;
        wait_until("a task to be held", || self.fleet.path("held").exists() || has_ended());
        let kind = self.rng.u8(..4);
        match kind {
            0 => self.fleet.restart_server(),
            1 => send_signal(self.fleet.agent_pid("h0"), Signal::KILL),
            2 => _ = self.fleet.on(app, "app cancel"),
            _ => _ = self.fleet.on(app, "app delete"),
        }
        std::fs::remove_file(hold).unwrap();
        if kind == 1 {
            self.fleet.restart_server();
        }
        if kind < 2 {
            self.fleet.finish(app, 0);
        }
        kind
    }

    fn check(&mut self, story: &str) {
        let fleet = &self.fleet;
        let story = format!("{story}\n{}", fleet.read("app.yaml"));
        fleet.scalebox("run --wait").ok();
        assert_eq!(fleet.scalebox("run --dry-run").ok(), "", "{story}");
        fleet
            .shell("rm -rf clean && mkdir clean && cp -r raw t.csv app.yaml clean && cd clean && scalebox run --wait")
            .ok();
        let runs = |log| {
            fleet
                .lines(log)
                .into_iter()
                .map(|line| line.split_once(' ').map(|(a, b)| (a.to_owned(), b.to_owned())).unwrap())
        };
        let clean: BTreeMap<_, _> = runs("clean/ran").collect();
        for output in clean.keys() {
            assert_eq!(fleet.read(output), fleet.read(format!("clean/{output}")), "{output} after {story}");
        }
        let with_cause = clean.into_iter().filter(|(output, sum)| self.made.get(output) != Some(sum));
        let ran = BTreeSet::from_iter(runs("ran"));
        assert_eq!(ran, with_cause.collect(), "{story}");
        self.made.extend(ran);
        fleet.shell("rm -f ran held").ok();
    }
}

fn try_seed(seed: u64) {
    let mut rng = Rng::with_seed(seed);
    let modules = generate(&mut rng);
    let mut trial = Trial { fleet: Fleet::new(&[]), rng, modules, rows: BTreeMap::new(), made: BTreeMap::new() };
    (0..4).for_each(|_| trial.add_row());
    trial.fleet.write("raw/ref", "0");
    let mut story = format!("seed {seed}");
    for round in 0..=EDITS {
        for _ in 0..trial.rng.usize(1..3).min(round) {
            story += &format!(", {}", trial.edit());
        }
        trial.write_app();
        if trial.rng.u8(..3) == 0 {
            story += &format!(", interruption {}", trial.interrupt());
        }
        trial.check(&story);
    }
}

#[test]
fn after_any_edit_the_files_are_those_of_a_clean_run_and_nothing_ran_without_cause() {
    let seeds = std::env::var("PIPELINE_SEEDS").map_or(3, |count| count.parse().unwrap());
    (0..seeds).for_each(try_seed);
}
