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
            // Five hosts in two zones are left after the failure.
            let gang = if rule.contains("zone") { rng.u8(1..3) } else { rng.choice([1, 1, 1, 2, 5]).unwrap() };
            let limit = if rng.u64(..4) < seed % 5 { u32::from(run) + rng.u32(1..30) } else { 0 };
            format!("r{at},{cpu},{memory},{gpu},{rule},{priority},{arrive},{run},{gang},{limit}\n")
        };
        let requests: String = (0..150).map(request).collect();
        let columns = "name,cpu,mem_gb,gpu,group,spread,best_effort,priority,arrive_s,run_s,gang,task_max_seconds";
        let files = Files::new(&format!("name,cpu,mem_gb,gpu,label.zone\n{hosts}"), &format!("{columns}\n{requests}"));
        let usage: String = (0..150).map(|at| format!("r{},{},{}\n", at / 2, at % 2 * 30, rng.u8(0..5))).collect();
        files.write("usage.csv", &format!("name,at_s,mem_gb\n{usage}"));
        let outcome = first(&files, &format!("--fail z1@100 --usage usage.csv --seed {seed}"));
        assert_eq!([&outcome["placed"], &outcome["holders_delayed"]], [150, 0], "seed {seed}");
    }
}

#[test]
fn a_gang_is_placed_whole_or_not_at_all() {
    let requests = "name,cpu,gang,spread\napart,1,3,host\nhuge,2,7,\nwide,3,4,\npair,1,2,\n";
    let files = Files::new(THREE_HOSTS, requests);
    let outcome = first(&files, "");
    assert_has(&outcome, json!({"requests": 4, "placed": 2, "allocation": {"cpu": 0.416667}}));
    assert_eq!(files.read("out.csv"), "name,host,gpus\napart,a b c,\nhuge,,\nwide,,\npair,a a,\n");
    let reasons = outcome["rejected"].to_string();
    assert!(reasons.contains("needs 7 slots at once, and they could hold 6"), "{reasons}");
    for (cell, cause) in
        [("0,", "from 1 to the limit"), ("2.5,", "not a whole number"), ("2,a", "cannot have a `host`")]
    {
        let error = Files::new(THREE_HOSTS, &format!("name,gang,host\nx,{cell}\n")).workload().unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
    }
}

#[test]
fn a_gang_that_loses_one_member_starts_again_whole() {
    let requests = "name,cpu,gang,priority,arrive_s,run_s\ngang,4,2,0,0,100\nurgent,4,2,5,50,10\n";
    let outcome = first(&Files::new(THREE_HOSTS, requests), "--fail a@20");
    assert_has(&outcome["priorities"]["0"], json!({"preemptions": 1, "work_lost_s": 50.0, "wait_max_s": 10.0}));
}

#[test]
fn held_room_is_lent_only_to_requests_that_end_in_time() {
    let requests = "name,cpu,arrive_s,run_s,task_max_seconds\n\
                    running,2,0,100,100\nlarge,4,1,10,\nlong,1,2,5,200\nendless,1,2,5,\nshort,1,2,5,60\n";
    let outcome = first(&Files::new(ONE_HOST, requests), "");
    assert_has(&outcome, json!({"backfilled": 1, "wait_max_s": 108.0, "wait_mean_s": 63.0, "holders_delayed": 0}));
}

/// Gangs of up to half of 16 hosts among single requests, which keep `load` of the CPUs busy.
fn mixed_requests(seed: u64, load: f64, has_limits: bool) -> Files {
    let (mut rng, mut now) = (fastrand::Rng::with_seed(seed), 0.0);
    let request = |at| {
        let (cpu, gang) = if rng.u8(..10) == 0 { (8, rng.u32(2..=8)) } else { (rng.u32(1..=4), 1) };
        let run = (10.0 * 100f64.powf(rng.f64())).round();
        let limit = if has_limits { (run * (1.0 + rng.f64())).round().to_string() } else { String::new() };
        // The mean request takes 6.25 CPUs for 215 s.
        now += 2.0 * rng.f64() * 6.25 * 215.0 / 128.0 / load;
        format!("r{at},{cpu},{gang},{now:.1},{run},{limit}\n")
    };
    let requests: String = (0..1_500).map(request).collect();
    let hosts: String = (0..16).map(|at| format!("n{at},8\n")).collect();
    Files::new(&format!("name,cpu\n{hosts}"), &format!("name,cpu,gang,arrive_s,run_s,task_max_seconds\n{requests}"))
}

#[test]
fn mixed_gangs_wait_half_as_long_as_in_strict_order_and_none_starves() {
    for (seed, has_limits) in [(1, true), (2, true), (1, false), (2, false)] {
        let files = mixed_requests(seed, 0.8, has_limits);
        let [ours, strict] = ["", "--first-come"].map(|options| first(&files, options));
        let ratio = |figure| ours[figure].as_f64().unwrap() / strict[figure].as_f64().unwrap();
        assert_has(&ours, json!({"placed": 1_500, "holders_delayed": 0}));
        assert!(ratio("wait_mean_s") <= 0.5 && ratio("wait_max_s") < 4.0, "{ours}\n{strict}");
        assert_eq!(ours["backfilled"] != 0, has_limits);
    }
}
