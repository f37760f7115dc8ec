use crate::{Files, THREE_HOSTS, assert_has};
use serde_json::{Value, json};

const ONE_HOST: &str = "name,cpu,mem_gb\na,4,8\n";

fn first(files: &Files, options: &str) -> Value {
    files.run(&format!("simulate {options}"))["policies"][0].take()
}

#[test]
fn policies_are_compared_side_by_side() {
    let files = Files::new(THREE_HOSTS, "name,cpu,mem_gb\nweb-a,1,2\nweb-b,1,2\nbatch,2,4\n");
    let answer = files.run("simulate --policy default,best-fit --policy spread --compact");
    for (at, hosts) in [1, 1, 3].into_iter().enumerate() {
        assert_has(&answer["policies"][at], json!({"hosts_used": hosts, "rejections": 0}));
        assert_eq!(answer["policies"][at]["compact"]["hosts"], 1);
    }
}

#[test]
fn with_no_times_each_request_gets_one_try() {
    let requests = "name,cpu,mem_gb,host,priority\nbatch,2,4,,9\nx,0,8,a,\ny,4,0,b,\n";
    let files = Files::new("name,cpu,mem_gb\na,4,8\nb,4,8\n", requests);
    let outcome = first(&files, "");
    assert_has(&outcome, json!({"rejections": 1, "preemptions": 0, "allocation": {"cpu": 0.5, "mem_gb": 0.5}}));
    assert_eq!(outcome["stranded"], json!({"cpu": 0.25, "mem_gb": 0.25}));
    assert!(outcome["rejected"][0]["reason"].as_str().unwrap().contains("fragmentation"));
    assert_eq!(files.read("out.csv"), "name,host,gpus\nbatch,,\nx,a,\ny,b,\n");
}

#[test]
fn a_higher_priority_preempts_and_the_victim_starts_again() {
    let outcome = first(&Files::new(ONE_HOST, "name,cpu,priority,arrive_s,run_s\nlow,4,0,0,100\nhigh,2,5,30,10\n"), "");
    assert_has(
        &outcome["priorities"]["0"],
        json!({"preemptions": 1, "work_lost_s": 30.0, "wait_p99_s": 10.0, "placed": 1}),
    );
    assert_has(&outcome["priorities"]["5"], json!({"preemptions": 0, "wait_p99_s": 0.0}));
    assert_eq!(outcome["allocation"]["cpu"], 0.964286);
}

#[test]
fn a_large_request_is_not_starved_by_small_ones() {
    let small: String = (0..500).map(|at| format!("s{at},1,{},5\n", at * 2)).collect();
    let outcome =
        first(&Files::new(ONE_HOST, &format!("name,cpu,arrive_s,run_s\nlarge,4,1,5\nhuge,5,0,1\n{small}")), "");
    assert_eq!(outcome["rejections"], 1);
    // Had it waited for the stream to end, the run would have been longer and emptier.
    assert_eq!(outcome["allocation"]["cpu"], (2520.0 / 4.0 / 1003.0 * 1e6_f64).round() / 1e6);
}

#[test]
fn a_zone_fails_and_its_replica_moves() {
    let hosts = "name,cpu,label.zone\na,4,z1\nb,4,z1\nc,4,z2\nd,4,z3\n";
    let files = Files::new(hosts, "name,cpu,group,spread,arrive_s\nw1,1,web,zone,0\nw2,1,web,zone,0\n");
    let outcome = first(&files, "--fail zone=z1@60");
    assert_has(&outcome["failures"][0], json!({"hosts_lost": 2, "groups": {"web": {"replicas": 2, "survived": 1}}}));
    assert_has(&outcome, json!({"moves": 1, "work_lost_s": 60.0, "rejections": 0}));
    assert_eq!(files.read("out.csv"), "name,host,gpus\nw1,d,\nw2,c,\n");
}

#[test]
fn best_effort_work_runs_in_the_gap_and_is_evicted_when_use_grows() {
    let files =
        Files::new(ONE_HOST, "name,mem_gb,best_effort,arrive_s,run_s\nservice,8,no,0,1000\nfiller,4,yes,0,900\n");
    assert_has(&first(&files, ""), json!({"preemptions": 0, "wait_p99_s": 1000.0}));
    files.write("usage.csv", "name,at_s,mem_gb\nservice,0,2\nservice,500,7\n");
    assert_has(&first(&files, "--usage usage.csv"), json!({"preemptions": 1, "work_lost_s": 480.0, "placed": 2}));
}

#[test]
fn names_stay_text_in_the_report() {
    let files = Files::new("name,<i>\na,1\n", "name,<i>,run_s\nfits,1,5\n<script>,2,5\n");
    files.run("simulate --report report.html");
    let page = files.read("report.html");
    assert!(page.contains("<polyline") && page.contains("&lt;script&gt;"));
    assert!(!page.contains("<script") && !page.contains("<i>"));
}

/// The simulator panics if its own books find a placement wrong.
#[test]
fn random_runs_pass_the_checker_and_serve_every_request() {
    for seed in 0..20 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let hosts: String =
            (0..8).map(|at| format!("n{at},{},{},2,z{}\n", rng.u8(4..9), rng.u8(8..17), at % 3)).collect();
        let request = |at| {
            let gpu = rng.choice([0.0, 0.0, 0.3, 0.6, 1.0, 2.0]).unwrap();
            let rule = rng.choice([",,no", ",,no", ",,yes", "a,zone,no", "b,host,no"]).unwrap();
            let [cpu, memory, priority, arrive, run] = [1..5, 1..9, 0..3, 0..200, 0..60].map(|range| rng.u8(range));
            format!("r{at},{cpu},{memory},{gpu},{rule},{priority},{arrive},{run}\n")
        };
        let requests: String = (0..150).map(request).collect();
        let columns = "name,cpu,mem_gb,gpu,group,spread,best_effort,priority,arrive_s,run_s";
        let files = Files::new(&format!("name,cpu,mem_gb,gpu,label.zone\n{hosts}"), &format!("{columns}\n{requests}"));
        let usage: String = (0..150).map(|at| format!("r{},{},{}\n", at / 2, at % 2 * 30, rng.u8(0..5))).collect();
        files.write("usage.csv", &format!("name,at_s,mem_gb\n{usage}"));
        let outcome = first(&files, &format!("--fail z1@100 --usage usage.csv --seed {seed}"));
        assert_eq!(outcome["placed"], 150, "seed {seed}");
    }
}
