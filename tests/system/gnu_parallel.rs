//! `scalebox parallel` beside Debian's `parallel`: each line of `gnu_parallel.txt` gives the same standard output and
//! exit status with both.

use crate::support::*;
use std::os::unix::fs::symlink;

const LINES: &str = include_str!("gnu_parallel.txt");
const THREADS: usize = 4;

/// Each line gets a directory with these files.
const FILES: [(&str, &str); 9] = [
    ("abc", "a\nb\nc\n"),
    ("nums", "1\n2\n"),
    ("empty", ""),
    ("table.csv", "name,size\r\nx y, 1\r\nz,2\r\n"),
    ("table.tsv", "name\tpath\nx y\tin/a.tar.gz\nz\tb\n"),
    ("odd/a b.txt", "1\n"),
    ("odd/it's \"so\" $HOME;*.txt", "22\n"),
    ("odd/-n", "333\n"),
    ("odd/two\nlines.数据", "4444\n"),
];

#[test]
fn every_line_agrees() {
    let lines: Vec<_> = LINES.lines().filter(|line| !line.is_empty() && !line.starts_with('#')).collect();
    assert!(lines.len() >= 100);
    let sandbox = Sandbox::new();
    assert_contains(&sandbox.shell("parallel --version").ok(), "GNU parallel");
    std::fs::create_dir(sandbox.path("ours")).unwrap();
    symlink(BINARY, sandbox.path("ours/parallel")).unwrap();
    let run = |index: usize, side: &str| {
        let dir = sandbox.path(format!("{index}-{side}"));
        FILES.iter().for_each(|(name, text)| drop(sandbox.write(dir.join(name), text)));
        // Without `exit`, bash would replace itself, and GNU's would take its shell from whatever started the tests.
        let line = format!("PATH={}:$PATH\n{}\nexit", sandbox.path(side).display(), lines[index]);
        sandbox.shell(&line).dir(dir).run()
    };
    let difference = |index: usize| {
        let (gnu, ours) = (run(index, "gnu"), run(index, "ours"));
        let show = |ended: &Ended| format!("{} {:?}", ended.code, ended.stdout.chars().take(600).collect::<String>());
        let agrees = (gnu.code, &gnu.stdout_bytes) == (ours.code, &ours.stdout_bytes);
        (!agrees)
            .then(|| format!("{}\n  GNU:  {}\n  ours: {}\n  {}", lines[index], show(&gnu), show(&ours), ours.stderr))
    };
    let differences: Vec<_> = std::thread::scope(|scope| {
        let (difference, count) = (&difference, lines.len());
        let share =
            |first| scope.spawn(move || (first..count).step_by(THREADS).filter_map(difference).collect::<Vec<_>>());
        (0..THREADS).map(share).collect::<Vec<_>>().into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    });
    assert!(differences.is_empty(), "{}", differences.join("\n"));
}
