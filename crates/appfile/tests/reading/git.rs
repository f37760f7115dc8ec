//! Apps and code from real git repositories.

use crate::{Project, one_module};
use scalebox_appfile::AppSource;
use scalebox_model::AppSpec;
use std::io::{BufRead, BufReader, Write};
use std::path::PathBuf;
use std::process::Command;

fn git(project: &Project, arguments: &str) -> String {
    git_in(project, "repo", arguments)
}

fn git_in(project: &Project, repository: &str, arguments: &str) -> String {
    let output = Command::new("git")
        .args(["-c", "user.name=t", "-c", "user.email=t@example.invalid"])
        .args(arguments.split(' '))
        .envs([("GIT_CONFIG_GLOBAL", "/dev/null"), ("GIT_CONFIG_NOSYSTEM", "1")])
        .current_dir(project.dir.join(repository))
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap().trim().into()
}

fn commit(project: &Project, script: &str) -> String {
    project.write("repo/apps/one/code/run.sh", script);
    project.write("repo/apps/one/app.yaml", one_module("arguments: {code_path: ./code}"));
    git(project, "init -q -b main");
    git(project, "add -A");
    git(project, "commit -q -m change");
    git(project, "rev-parse HEAD")
}

fn read(project: &Project, address: &str) -> Result<AppSpec, String> {
    let (file, messages) = project.read_source(AppSource::Git(address.into()));
    file.and_then(|file| file.app).ok_or(messages)
}

fn script(app: &AppSpec) -> String {
    std::fs::read_to_string(format!("{}/run.sh", app.modules[0].launch.code.as_ref().unwrap().path)).unwrap()
}

#[test]
fn a_ref_is_pinned_to_its_commit() {
    let project = Project::new();
    let old = commit(&project, "old");
    git(&project, "tag -a v1 -m one");
    git(&project, "branch feature/x");
    let new = commit(&project, "new");
    let by_commit = [format!("@{}", &old[..8]), format!("@{old}")];
    let refs = [&*by_commit[0], &by_commit[1], "@v1", "@feature/x"].map(|name| (name, &old, "old"));
    for (name, commit, content) in refs.into_iter().chain([("", &new, "new"), ("@main", &new, "new")]) {
        let address = format!("git+file://{}{name}#apps/one", project.path("repo"));
        let app = read(&project, &address).unwrap();
        assert_eq!((script(&app).as_str(), app.commit.as_ref(), &*app.name), (content, Some(commit), "one"));
        assert_eq!((&app.modules[0].launch.code.as_ref().unwrap().commit, app.source), (&app.commit, Some(address)));
    }
}

#[test]
fn code_path_may_be_a_git_address() {
    let project = Project::new();
    let commit = commit(&project, "text");
    let app = project.app(one_module("arguments: {code_path: 'git+./repo@main#apps/one/code'}"));
    assert_eq!((script(&app), app.modules[0].launch.code.clone().unwrap().commit), ("text".into(), Some(commit)));
}

#[test]
fn a_commit_on_no_branch_and_a_repository_of_sha256_are_fetched() {
    let project = Project::new();
    project.write("repo/file", "");
    git(&project, "init -q -b main --object-format=sha256");
    commit(&project, "merged");
    let proposed = commit(&project, "proposed");
    git(&project, "update-ref refs/pull/1/head HEAD");
    git(&project, "reset -q --hard HEAD~");
    for (reference, content) in [("main", "merged"), (&proposed, "proposed")] {
        assert_eq!(script(&read(&project, &format!("git+./repo@{reference}#apps/one")).unwrap()), content);
    }
}

#[test]
fn submodules_come_at_their_pinned_commits_or_nothing_does() {
    let project = Project::new();
    commit(&project, "text");
    for (name, parent, place) in [("inner", "outer", "inner"), ("outer", "repo", "apps/one/code/outer")] {
        project.write(&format!("{name}/file"), "pinned").write(&format!("{parent}/file"), "");
        for arguments in ["init -q", "add -A", "commit -qm one"] {
            git_in(&project, name, arguments);
        }
        git_in(&project, parent, "init -q");
        git_in(&project, parent, &format!("-c protocol.file.allow=always submodule -q add ../{name} {place}"));
        project.write(&format!("{name}/file"), "later");
        git_in(&project, name, "commit -qam two");
    }
    commit(&project, "text");
    let app = read(&project, "git+./repo#apps/one").unwrap();
    let outer = PathBuf::from(&app.modules[0].launch.code.as_ref().unwrap().path).join("outer");
    for file in ["file", "inner/file"] {
        assert_eq!(std::fs::read_to_string(outer.join(file)).unwrap(), "pinned");
    }
    assert!(!outer.join(".git").exists());

    commit(&project, "newer");
    std::fs::remove_dir_all(project.dir.join("inner")).unwrap();
    let messages = read(&project, "git+./repo#apps/one").unwrap_err();
    assert!(messages.contains("inner' does not exist"), "{messages}");
}

#[test]
fn a_fetch_removes_what_a_killed_one_has_left() {
    let project = Project::new();
    project.write("cache/.fetchAbc/git/HEAD", "");
    commit(&project, "text");
    read(&project, "git+./repo#apps/one").unwrap();
    assert_eq!(project.dir.join("cache").read_dir().unwrap().count(), 1);
}

#[test]
fn racing_fetches_share_one_checkout() {
    let project = Project::new();
    commit(&project, "text");
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| assert_eq!(script(&read(&project, "git+./repo#apps/one").unwrap()), "text"));
        }
    });
    assert_eq!(project.dir.join("cache").read_dir().unwrap().count(), 1);
}

#[test]
fn a_bad_address_gets_one_message() {
    let project = Project::new();
    project.write("repo/file", "");
    std::os::unix::fs::symlink(&project.dir, project.dir.join("repo/out")).unwrap();
    commit(&project, "");
    for (address, cause) in [
        ("git+./missing", "fatal:"),
        ("git+./repo@nope", "fatal:"),
        ("git+./repo@abcdef12", "fatal:"),
        ("git+./repo#nope", "fatal:"),
        ("git+./repo#apps", "has no apps/app.yaml"),
        ("git+./repo#apps/../..", "leaves the repository"),
        ("git+./repo#out", "leaves the repository"),
        ("git+--version", "not a git URL"),
        ("git+./repo@--all", "not the name of a branch"),
        ("git+./repo@main:other", "not the name of a branch"),
    ] {
        let messages = read(&project, address).unwrap_err();
        assert!(messages.contains(cause) && messages.matches("error:").count() == 1, "{address}: {messages}");
    }
}

/// Serves the files of `dir` on loopback to the user `me` with the password `hunter2`.
fn serve_with_password(dir: PathBuf) -> u16 {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let head: Vec<_> =
                BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
            let path = head.first().and_then(|line| line.split([' ', '?']).nth(1)).unwrap_or("/");
            let (status, body) = match std::fs::read(dir.join(&path[1..])) {
                _ if !head.iter().any(|line| line.ends_with("Basic bWU6aHVudGVyMg==")) => {
                    ("401 No\r\nWWW-Authenticate: Basic realm=\"r\"", Vec::new())
                }
                Ok(body) => ("200 OK", body),
                Err(_) => ("404 No", Vec::new()),
            };
            let head = format!("HTTP/1.1 {status}\r\nConnection: close\r\nContent-Length: {}\r\n\r\n", body.len());
            let _ = stream.write_all(&[head.as_bytes(), &body].concat());
        }
    });
    port
}

#[test]
fn credentials_are_used_but_never_kept_or_shown() {
    let project = Project::new();
    commit(&project, "text");
    git(&project, "update-server-info");
    let site = format!("127.0.0.1:{}", serve_with_password(project.dir.join("repo")));
    let with_code =
        |rest: &str| one_module(&format!("arguments: {{code_path: 'git+http://me:hunter2@{site}/.git{rest}'}}"));
    let app = read(&project, &format!("git+http://me:hunter%32@{site}/.git#apps/one")).unwrap();
    assert_eq!(app.source, Some(format!("git+http://{site}/.git#apps/one")));
    let seen = format!("{:?}{}", project.app(with_code("#apps/one/code")), project.refusal(with_code("@nope")));
    assert!(seen.contains("@nope") && !seen.contains("hunter"), "{seen}");
    let unescaped = project.refusal(with_code("").replace("hunter2", "a/hunter2"));
    assert!(unescaped.contains("%2F") && !unescaped.contains("hunter"), "{unescaped}");
    let search = Command::new("grep").args(["-rq", "hunter"]).arg(project.dir.join("cache")).status().unwrap();
    assert_eq!(search.code(), Some(1));
}
