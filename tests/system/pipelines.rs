//! Declared pipelines with real tools, in containers and on PostgreSQL.

use crate::database::Database;
use crate::machine::*;
use crate::support::*;
use fastrand::Rng;
use std::collections::BTreeMap;

const CHROMOSOMES: [&str; 3] = ["chr1", "chr2", "chr3"];
const LENGTH: usize = 3_000;

fn complement(base: &u8) -> u8 {
    b"TGCA"[b"ACGT".iter().position(|known| known == base).unwrap()]
}

/// Pairs of reads from a genome that differs from the reference at one place on each chromosome.
fn write_lane(sandbox: &Sandbox, reference: &[Vec<u8>], name: &str, place: usize, rng: &mut Rng) {
    let mut files = [String::new(), String::new()];
    for (chromosome, bases) in CHROMOSOMES.iter().zip(reference) {
        let mut bases = bases.clone();
        bases[place - 1] = complement(&bases[place - 1]);
        for number in 0..200 {
            let length = rng.usize(280..320);
            let fragment = &bases[rng.usize(..LENGTH - length)..][..length];
            let reads = [fragment[..100].to_vec(), fragment.iter().rev().take(100).map(complement).collect()];
            for (file, read) in files.iter_mut().zip(reads) {
                *file += &format!(
                    "@{name}-{chromosome}-{number}\n{}\n+\n{}\n",
                    String::from_utf8(read).unwrap(),
                    "I".repeat(100)
                );
            }
        }
    }
    (1..).zip(files).for_each(|(end, reads)| _ = sandbox.write(format!("reads/{name}_{end}.fq"), reads));
    let (sample, lane) = name.split_once('.').unwrap();
    sandbox.write(
        "samples.csv",
        sandbox.read("samples.csv") + &format!("{sample},{lane},reads/{name}_1.fq,reads/{name}_2.fq\n"),
    );
}

/// How many tasks of each module were not skipped.
#[track_caller]
fn ran(sandbox: &Sandbox, call: Call) -> String {
    let (tasks, mut counts) = (sandbox.tasks(call.app_id()), BTreeMap::<_, u32>::new());
    tasks
        .iter()
        .filter(|task| task["cause"] != "cached")
        .for_each(|task| *counts.entry(task["module"].as_str().unwrap()).or_default() += 1);
    Vec::from_iter(counts.iter().map(|(module, count)| format!("{module}={count}"))).join(" ")
}

fn check_variants_example(sandbox: &Sandbox) {
    let mut rng = Rng::with_seed(1);
    let reference = CHROMOSOMES.map(|_| Vec::from_iter((0..LENGTH).map(|_| b"ACGT"[rng.usize(..4)])));
    let records = CHROMOSOMES
        .iter()
        .zip(&reference)
        .map(|(name, bases)| format!(">{name}\n{}\n", str::from_utf8(bases).unwrap()));
    sandbox.write("ref.fa", records.collect::<String>());
    sandbox.write("samples.csv", "Sample,Lane,R1,R2\n");
    for (name, place) in [("A.1", 1_000), ("A.2", 1_000), ("B.1", 1_500)] {
        write_lane(sandbox, &reference, name, place, &mut rng);
    }
    let run =
        || ran(sandbox, sandbox.scalebox("run --wait").arg(concat!(env!("CARGO_MANIFEST_DIR"), "/examples/variants")));
    let assert_calls = |places: &[usize]| {
        let found = sandbox.shell(r"bcftools query -f '%CHROM:%POS\n' variants.vcf").ok();
        let planted = CHROMOSOMES.iter().flat_map(|name| places.iter().map(move |place| format!("{name}:{place}\n")));
        assert_eq!(found, planted.collect::<String>());
        assert_contains(&sandbox.read("report.txt"), &format!("number of SNPs:\t{}", 3 * places.len()));
    };
    assert_eq!(run(), "align=3 call=3 index=1 merge=2 report=1");
    assert_calls(&[1_000, 1_500]);
    assert_eq!(run(), "");
    write_lane(sandbox, &reference, "C.1", 2_000, &mut rng);
    assert_eq!(run(), "align=1 call=3 merge=1 report=1");
    assert_calls(&[1_000, 1_500, 2_000]);
    sandbox.shell("rm vcf/chr2.vcf.gz && touch ref.fa reads/*").ok();
    assert_eq!(run(), "call=1");
    assert_calls(&[1_000, 1_500, 2_000]);
}

#[test]
fn the_variants_example_finds_what_was_planted_and_reruns_only_what_changed() {
    check_variants_example(&Sandbox::new());
}

#[test]
fn the_same_on_postgresql() {
    let (database, sandbox) = (Database::start(), Sandbox::new());
    let _server = sandbox.start_server(&database.store());
    check_variants_example(&sandbox);
    assert_eq!(sandbox.scalebox("cache clear bam").ok(), "forgot 3 results\n");
    assert_eq!(database.sql("SELECT count(*), count(success) FROM scalebox.outputs"), "18|9");
}

#[test]
fn a_line_works_alike_in_an_image_with_no_bash_and_a_new_image_runs_it_again() {
    let (sandbox, far) = (Sandbox::new(), far_dir());
    busybox_tree(&sandbox);
    let image = Image::import(&sandbox, "docker");
    let (name, far) = (&image.name, far.path().display());
    sandbox
        .shell(&format!(
            "mkdir {far}/{{in,linked}} && echo 1 > {far}/in/a && echo 2 > {far}/linked/b && ln -s {far}/linked/b b"
        ))
        .ok();
    sandbox.write("t.csv", format!("name,path\nit's a,{far}/in/a\nb,b\n"));
    sandbox.write("ref/tail", "");
    sandbox.write("code/run.sh", "#!/bin/sh\nwc -l < \"$WORK_DIR/gathered.jsonl\" > \"$output\"\n");
    sandbox.app(&format!(
        r#"
        modules:
          copy:
            base_image: {name}
            for_each: {{table: t.csv}}
            inputs: ["{{path}}"]
            outputs: ["{far}/out/{{name}}"]
            volumes: ["./ref:/ref:ro"]
            run: /bin/cat "$input" /ref/tail > "$output"
          all: {{base_image: {name}, gather: {{from: copy}}, outputs: [all.txt], run: 'cat "${{copy[@]}}" > "$output"'}}
          count: {{base_image: {name}, gather: {{from: copy}}, outputs: [count.txt], arguments: {{code_path: ./code}}}}"#
    ));
    let run = || ran(&sandbox, sandbox.scalebox("run --wait --timeout 120"));
    assert_eq!(run(), "all=1 copy=2 count=1");
    assert_eq!([sandbox.read("all.txt"), sandbox.read("count.txt")], ["1\n2\n", "2\n"]);
    assert_eq!([sandbox.scalebox("run --dry-run").ok(), run()], ["", ""]);
    sandbox.write("ref/tail", "edited");
    assert_contains(&sandbox.scalebox("run --dry-run").ok(), "input /ref/tail changed");

    let old = sandbox.shell(&format!("docker image inspect --format '{{{{.Id}}}}' {name}")).ok();
    sandbox.shell(&format!("tar -C tree -c . | docker import --change 'ENV NEW=1' - {name}")).ok();
    assert_contains(&sandbox.scalebox("run --dry-run").ok(), "image changed");
    assert_eq!(run(), "all=1 copy=2 count=1");
    sandbox.scalebox("server stop").ok();
    assert_eq!(
        (image.containers(), sandbox.shell(&format!("docker ps -qa --filter ancestor={old}")).ok()),
        (0, "".into())
    );
    sandbox.shell(&format!("docker rmi {old}")).ok();
}
