//! Apps and code from git.

use crate::support::*;

/// Commits an app whose script logs `version`, and gives the commit.
fn commit(sandbox: &Sandbox, version: &str) -> String {
    sandbox.script("repo/app/code/run.sh", &format!("echo {version} >>out"));
    sandbox.write("repo/app/app.yaml", "modules: {a: {arguments: {code_path: ./code}}}");
    let git = "git init -q -b main && git add -A && git -c user.name=t -c user.email=t@example.invalid commit -qm x";
    sandbox.shell(&format!("cd repo && {git} && git rev-parse HEAD")).ok().trim().into()
}

fn run_one(sandbox: &Sandbox, body: &str) {
    sandbox.scalebox(format!("task add --app-id 1 {body}")).ok();
    sandbox.scalebox("app wait --app-id 1").ok();
}

#[test]
fn an_app_stays_at_its_commit_until_it_is_updated() {
    let sandbox = Sandbox::new();
    let (old, address) = (commit(&sandbox, "old"), format!("git+file://{}@main#app", sandbox.path("repo").display()));
    sandbox.scalebox("run").arg(&address).ok();
    let new = commit(&sandbox, "new");
    run_one(&sandbox, "1");
    assert_contains(&sandbox.scalebox("app show").ok(), &old);
    sandbox.scalebox("app update --app-id 1").arg(&address).ok();
    run_one(&sandbox, "2");
    assert_contains(&sandbox.scalebox("app show").ok(), &new);
    assert_eq!(sandbox.read("out"), "old\nnew\n");
}

#[test]
fn code_from_git_outlives_its_repository_and_shows_its_commit() {
    let sandbox = Sandbox::new();
    let commit = commit(&sandbox, "kept");
    sandbox.app("modules: {a: {arguments: {code_path: 'git+./repo#app/code'}}}");
    sandbox.scalebox("run").ok();
    std::fs::remove_dir_all(sandbox.path("repo")).unwrap();
    run_one(&sandbox, "1");
    assert_eq!(sandbox.read("out"), "kept\n");
    assert_contains(&sandbox.scalebox("app show").ok(), &commit);
}

#[test]
fn a_missing_ref_or_subdirectory_creates_nothing() {
    let sandbox = Sandbox::new();
    commit(&sandbox, "x");
    assert_contains(&sandbox.scalebox("run git+./repo@nope#app").fails(1), "couldn't find remote ref nope");
    assert_contains(&sandbox.scalebox("run git+./repo#nope").fails(1), "'nope' does not exist");
    assert_eq!(sandbox.scalebox("app list --json").ok(), "");
}

#[test]
fn the_users_git_settings_do_not_change_the_files() {
    let sandbox = Sandbox::new();
    sandbox.write("repo/.gitattributes", "* text export-ignore");
    sandbox.shell("mkdir -p repo/app/code && ln -s run.sh repo/app/code/setup.sh").ok();
    commit(&sandbox, "ran");
    let hooks = sandbox.script("hooks/post-checkout", "exit 1").with_file_name("");
    let settings = format!("[core]\nsymlinks = false\neol = crlf\nhooksPath = {}", hooks.display());
    let run = sandbox.scalebox("run --wait git+./repo#app").env("GIT_CONFIG_GLOBAL", sandbox.write("config", settings));
    run.env("GIT_NAMESPACE", "other").env("GIT_INDEX_FILE", "/absent/index").stdin("a\n").ok();
    assert_eq!(sandbox.read("out"), "ran\nran\n");
    assert_eq!(sandbox.shell("grep -rl $'\\r' $SCALEBOX_HOME/git/*/tree").fails(1), "");
}
