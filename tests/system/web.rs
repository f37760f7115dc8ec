//! The web side against outside tools: Chromium through Playwright, schemathesis, promtool and curl.

use crate::support::*;

const DRIVER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/system/web/dashboard.py");
const HOSTILE: &str = r#"<img src=x onerror="document.title='run'"> =1+1 $(id) `id` {a,b} "数据" \"#;

/// App 1 has a task that has failed, one that runs until the file `go` exists, and one that waits behind it.
fn failing_app() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.script(
        "work/run.sh",
        r#"
        echo "said $1"
        [ "$1" != slow ] || until [ -e go ]; do [ ! -e more ] || { rm more; echo "said more"; }; sleep 0.05; done
        [ "$1" != "$HOSTILE" ] || [ -e mended ] || { echo "cannot read $1" >&2; exit 7; }
        "#,
    );
    sandbox.app(
        r#"
        name: ${HOSTILE}
        modules:
          fetch: {sink_modules: [work], slots: [h0], parameters: {vtask_role: head}}
          work:
            slots: [h0]
            arguments: {code_path: work, vtask_role: tail}
            environments: {HOSTILE: '${HOSTILE}'}
        "#,
    );
    sandbox
}

fn start(sandbox: &Sandbox) -> serde_json::Value {
    sandbox.scalebox("run -0").env("HOSTILE", HOSTILE).stdin(["fine", HOSTILE, "slow", "late"].join("\0")).ok();
    sandbox.wait_for_tasks(1, "failed", 1);
    sandbox.scalebox("event misc-add --app-id 1 note warn 0").arg(HOSTILE).ok();
    sandbox.scalebox("dashboard --json").json()
}

#[test]
fn a_browser_can_watch_and_steer_a_real_run() {
    let sandbox = failing_app();
    sandbox.script("bin/sbatch", "echo 'the queue is closed' >&2; exit 1");
    sandbox.script("bin/squeue", "true");
    sandbox.script("bin/sinfo", "echo 'main*|8|16000|(null)'");
    let _server = sandbox.shell("PATH=$PWD/bin:$PATH exec scalebox server start --listen 127.0.0.1:0").spawn();
    wait_until("the server to start", || sandbox.has_server());
    let url = start(&sandbox)["url"].take();
    sandbox.program("python3").arg(DRIVER).arg(url.as_str().unwrap()).arg(HOSTILE).ok();
}

#[test]
fn the_api_keeps_to_its_description() {
    let sandbox = failing_app();
    let dashboard = start(&sandbox);
    let (api, token) = (dashboard["api"].as_str().unwrap(), dashboard["token"].as_str().unwrap());
    // Most ids should name something, and the app must outlast the operations that need it.
    sandbox.write("schemathesis.toml", "[parameters]\n'path.app' = 1\n'path.host' = 'h0'\n");
    sandbox
        .write("hooks.py", "import schemathesis\nschemathesis.serializer.alias('application/x-ndjson', 'text/plain')");
    // Data that fits the schema may still make no sense in the present state, which the API answers with 422.
    let options = "--phases fuzzing --max-examples 4 --seed 1 --exclude-checks positive_data_acceptance";
    // `add_remote` connects to whatever its input names.
    let most = ["delete_app", "stream", "add_remote"].map(|name| format!("--exclude-operation-id {name}")).join(" ");
    for selection in [&most, "--include-operation-id delete_app"] {
        let command =
            format!("schemathesis run {api}/openapi.json -H \"Authorization: Bearer $TOKEN\" {options} {selection}");
        sandbox.shell(&command).env("TOKEN", token).env("SCHEMATHESIS_HOOKS", "hooks").ok();
    }
}

#[test]
fn metrics_come_over_https_on_the_agents_port_and_pass_promtool() {
    let sandbox = failing_app();
    let _server = sandbox.start_server("--listen 127.0.0.1:0");
    let _agent = sandbox.start_agent("n1", "");
    start(&sandbox);
    let token = sandbox.scalebox("token create --role read-only").ok();
    sandbox.write("header", format!("Authorization: Bearer {token}"));
    let curl = format!("curl -sS --cacert \"$SCALEBOX_HOME/tls.pem\" https://{}/metrics", sandbox.server_address());
    assert_eq!(sandbox.shell(&format!("{curl} -o /dev/null -w '%{{http_code}}'")).ok(), "401");
    let metrics = sandbox.shell(&format!("{curl} --fail -H @header")).ok();
    assert_contains(&metrics, r#"scalebox_attempts_failed_total{app="1",module="work"} 1"#);
    assert_contains(&metrics, r#"scalebox_host_up{cluster="local",host="n1"} 1"#);
    sandbox.shell("promtool check metrics").stdin(metrics).ok();
}
