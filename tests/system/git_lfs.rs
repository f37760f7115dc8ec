//! Code from git with files in LFS.

use crate::support::*;

#[test]
fn lfs_files_are_fetched_or_the_app_is_refused() {
    let sandbox = Sandbox::new();
    sandbox.script("repo/code/run.sh", r#"cat "$(dirname "$0")/model.bin" > out"#);
    sandbox.write("repo/code/model.bin", "weights");
    sandbox.write("repo/app.yaml", "modules: {a: {arguments: {code_path: ./code}}}");
    let commit = "git add -A && git -c user.name=t -c user.email=t@example.invalid commit -qm x";
    sandbox
        .shell(&format!("cd repo && git init -q && git lfs install --local && git lfs track '*.bin' && {commit}"))
        .ok();
    assert_contains(&sandbox.shell("git -C repo show HEAD:code/model.bin").ok(), "oid sha256:");

    let without_lfs = "mkdir bin && ln -s $(command -v git scalebox) bin && GIT_CONFIG_NOSYSTEM=1 PATH=$PWD/bin";
    assert_contains(&sandbox.shell(&format!("{without_lfs} scalebox run git+./repo")).fails(1), "git-lfs: not found");
    sandbox.scalebox("run --wait git+./repo").env("GIT_LFS_SKIP_SMUDGE", "1").stdin("a\n").ok();
    assert_eq!(sandbox.read("out"), "weights");
}
