//! The HTTP API, through a client that speaks just enough HTTP/1.0.

use crate::support::*;
use scalebox_model::limits;
use serde_json::{Value, json};
use std::collections::BTreeSet;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;

#[derive(Clone)]
struct Api {
    address: String,
    headers: String,
}

struct Answer {
    status: u16,
    head: String,
    body: String,
}

impl Api {
    /// With the dashboard's token.
    fn open(sandbox: &Sandbox) -> Self {
        let url = sandbox.scalebox("dashboard").ok();
        let (address, token) = url.trim().strip_prefix("http://").unwrap().split_once("/?token=").unwrap();
        Self { address: address.into(), headers: String::new() }.token(token)
    }

    fn token(&self, token: &str) -> Self {
        Self { headers: String::new(), ..self.clone() }.header(&format!("Authorization: Bearer {}", token.trim()))
    }

    fn header(&self, line: &str) -> Self {
        Self { headers: format!("{}{line}\r\n", self.headers), ..self.clone() }
    }

    fn connect(&self) -> TcpStream {
        let stream = TcpStream::connect(&self.address).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream
    }

    fn begin(&self, request: &str, body_bytes: usize) -> TcpStream {
        let mut stream = self.connect();
        let Self { address, headers } = self;
        let head =
            format!("Host: {address}\r\nContent-Type: application/json\r\nContent-Length: {body_bytes}\r\n{headers}");
        stream.write_all(format!("{request} HTTP/1.0\r\n{head}\r\n").as_bytes()).unwrap();
        stream
    }

    fn send(&self, request: &str, body: impl ToString) -> Answer {
        let body = body.to_string();
        let mut stream = self.begin(request, body.len());
        stream.write_all(body.as_bytes()).unwrap();
        Answer::read(stream)
    }

    #[track_caller]
    fn get(&self, path: &str) -> Value {
        self.send(&format!("GET /api/v1{path}"), "").json(200)
    }

    #[track_caller]
    fn post(&self, path: &str, body: impl ToString, status: u16) -> Value {
        self.send(&format!("POST /api/v1{path}"), body).json(status)
    }

    /// Each as `GET /api/v1/apps/{app}`.
    fn operations(&self) -> BTreeSet<String> {
        let mut operations = BTreeSet::new();
        for (path, methods) in self.get("/openapi.json")["paths"].as_object().unwrap() {
            let methods = methods.as_object().unwrap().keys();
            operations.extend(methods.map(|method| format!("{} {path}", method.to_uppercase())));
        }
        operations
    }
}

impl Answer {
    /// Without waiting for the end, which a stream never has.
    fn status_of(stream: TcpStream) -> u16 {
        BufReader::new(stream).lines().next().unwrap().unwrap()[9..12].parse().unwrap()
    }

    fn read(mut stream: TcpStream) -> Self {
        let mut text = String::new();
        stream.read_to_string(&mut text).unwrap();
        let (head, body) = text.split_once("\r\n\r\n").unwrap();
        Self { status: head[9..12].parse().unwrap(), head: head.into(), body: body.into() }
    }

    #[track_caller]
    fn json(self, status: u16) -> Value {
        assert_eq!(self.status, status, "{}", self.body);
        if status == 204 { Value::Null } else { serde_json::from_str(&self.body).unwrap() }
    }
}

fn tasks(bodies: impl IntoIterator<Item = impl ToString>) -> Value {
    bodies.into_iter().map(|body| json!({"body": body.to_string()})).collect()
}

const PAUSED_APP: &str = "parameters: {initial_status: PAUSED}\nmodules: {work: {run: 'echo $GREETING $1; [ $1 != bad ]', environments: ['GREETING=${GREETING:-hi}']}}";

#[test]
fn an_app_can_be_run_from_start_to_end() {
    let sandbox = Sandbox::new();
    let api = Api::open(&sandbox);
    let app = json!({"yaml": PAUSED_APP, "variables": {"GREETING": "hello"}, "tasks": tasks(["world", "bad"])});
    assert_eq!(api.post("/apps", app, 201)["tasks"]["created"], 2);
    assert_contains(api.get("/explain?app=1")["waiting"][0]["text"].as_str().unwrap(), "PAUSED");
    api.post("/apps/1/resume", "", 204);
    sandbox.scalebox("app wait").exits(1);
    assert_eq!(api.get("/tasks/1")["records"][0]["stdout"], "hello world\n");
    assert_eq!(api.get("/apps/1/tasks")["items"], json!(sandbox.tasks(1)));
    assert_eq!(api.get("/apps/1/tasks?status=failed")["items"], json!(sandbox.tasks(1)[1..]));
    assert_eq!(api.send("GET /api/v1/apps/1/attempts?format=csv", "").body, sandbox.scalebox("task export").ok());
    assert_contains(&api.send("GET /metrics", "").body, r#"scalebox_tasks{app="1",module="work",status="failed"} 1"#);
    assert_eq!(api.post("/apps/1/tasks/retry", "{}", 200)["count"], 1);
    api.send("DELETE /api/v1/apps/1", "").json(204);
    api.send("GET /api/v1/apps/1", "").json(404);
}

#[test]
fn the_manual_has_every_route_and_no_other() {
    let mut listed = BTreeSet::from(["GET /metrics".to_string()]);
    for row in include_str!("../../docs/http-api.md").lines().filter_map(|line| line.strip_prefix("| ")) {
        let Some((methods, rest)) = row.split_once(" | ").filter(|(_, rest)| rest.starts_with("`/")) else { continue };
        for path in rest.split(" |").next().unwrap().split(", ") {
            listed.extend(methods.split(", ").map(|method| format!("{method} /api/v1{}", path.trim_matches('`'))));
        }
    }
    let sandbox = Sandbox::new();
    assert_eq!(listed, Api::open(&sandbox).operations());
}

#[test]
fn pages_give_every_task_once() {
    let sandbox = Sandbox::new();
    let api = Api::open(&sandbox);
    api.post("/apps", json!({"yaml": PAUSED_APP, "tasks": tasks(1..=250)}), 201);
    let (mut ids, mut after) = (Vec::new(), json!(0));
    while !after.is_null() {
        let mut page = api.get(&format!("/apps/1/tasks?limit=50&after={after}"));
        ids.extend(page["items"].as_array().unwrap().iter().map(|task| task["id"].as_u64().unwrap()));
        after = page["next"].take();
    }
    assert!(ids.into_iter().eq(1..=250));
    assert_eq!(api.get(&format!("/apps/1/tasks?after={}", u64::MAX)), json!({"items": [], "next": null}));
}

#[test]
fn a_repeat_with_the_same_key_changes_nothing_even_after_a_restart() {
    let sandbox = Sandbox::new();
    let submit = |key: &str, body: &str| {
        let api = Api::open(&sandbox).header(&format!("Idempotency-Key: {key}"));
        api.post("/apps", json!({"yaml": PAUSED_APP, "tasks": tasks([body])}), 201)["app_id"].take()
    };
    assert_eq!([submit("one", "x"), submit("one", "x")], [1, 1]);
    sandbox.scalebox("server stop").ok();
    assert_eq!([submit("one", "x"), submit("two", "x"), submit("one", "other work")], [1, 2, 3]);
}

#[test]
fn the_stream_tells_of_changes_until_its_token_is_revoked() {
    let sandbox = Sandbox::new();
    let api = Api::open(&sandbox);
    api.post("/apps", json!({"yaml": PAUSED_APP, "tasks": tasks(["x"])}), 201);
    let reader = api.token(&sandbox.scalebox("token create --role read-only").ok());
    let mut lines = BufReader::new(reader.begin("GET /api/v1/stream?app=1", 0)).lines().map(Result::unwrap);
    assert!(lines.any(|line| line == "id: 0"), "a client that reconnects at once must have an id to go on from");
    assert!(lines.any(|line| line.contains("PAUSED")));
    api.post("/events", json!({"app_id": 1, "tag": "note", "level": "info", "text": "two\nlines", "json": [1]}), 204);
    assert_eq!(api.get("/events/latest")[0]["json"], "[1]");
    assert!(lines.any(|line| line.contains(r"two\nlines")));
    api.post("/apps/1/resume", "", 204);
    assert!(lines.any(|line| line.contains(r#""succeeded":1"#)));
    let replay = reader.header("Last-Event-ID: 0").begin("GET /api/v1/stream", 0);
    assert!(BufReader::new(replay).lines().any(|line| line.unwrap().contains(r"two\nlines")));
    sandbox.scalebox("token revoke 1").ok();
    assert!(lines.all(|line| line != ": quiet"));
}

#[test]
fn the_stream_of_all_apps_goes_past_the_first_page_of_them() {
    let sandbox = Sandbox::new();
    let api = Api::open(&sandbox);
    (0..1_000).for_each(|_| drop(api.post("/apps", json!({"yaml": "modules: {work: {}}"}), 201)));
    api.post("/apps", json!({"yaml": PAUSED_APP}), 201);
    let lines = BufReader::new(api.begin("GET /api/v1/stream", 0)).lines().map(Result::unwrap);
    assert!(lines.take_while(|line| line != ": quiet").any(|line| line.contains("PAUSED")));
}

#[test]
fn every_route_wants_a_token_of_the_right_role_before_it_looks_at_the_request() {
    let sandbox = Sandbox::new();
    let _server = sandbox.start_server("--listen 127.0.0.1:0");
    let api = Api::open(&sandbox);
    let with_role = |role: &str| api.token(&sandbox.scalebox(format!("token create --role {role}")).ok());
    let [revoked, reader, agent, remote] = ["admin", "read-only", "agent", "remote"].map(with_role);
    sandbox.scalebox("token revoke 1").ok();
    let (nobody, guesser) = (Api { headers: String::new(), ..api.clone() }, api.token("guess"));

    let mut routes =
        ["GET /", "GET /api/v1/openapi.json", "GET /no/such/route", "OPTIONS /api/v1/apps"].map(String::from).to_vec();
    routes.extend(api.operations().iter().map(|operation| operation.replace(['{', '}'], "")));
    assert!(routes.len() > 50);
    for route in routes {
        let statuses = [&nobody, &guesser, &revoked, &agent, &remote].map(|api| api.send(&route, "{not json").status);
        assert_eq!(statuses, [401, 401, 401, 403, 403], "{route}");
        let may_read = (route.starts_with("GET") || route.starts_with("OPTIONS")) && !route.contains("tokens");
        assert_eq!(Answer::status_of(reader.begin(&route, 0)) != 403, may_read, "{route}");
    }
}

#[test]
fn the_dashboards_token_ends_with_the_server_and_works_only_in_the_pages_own_address() {
    let sandbox = Sandbox::new();
    let before = Api::open(&sandbox);
    let token = before.headers.trim().rsplit(' ').next().unwrap();
    let nobody = Api { headers: String::new(), ..before.clone() };
    assert_eq!(nobody.send(&format!("GET /?token={token}"), "").status, 200);
    assert_eq!(nobody.send(&format!("GET /api/v1/apps?token={token}"), "").status, 401);
    sandbox.scalebox("server stop").ok();
    assert_eq!(Api::open(&sandbox).token(token).send("GET /api/v1/apps", "").status, 401);
}

#[test]
fn another_sites_page_can_neither_read_nor_act() {
    let sandbox = Sandbox::new();
    let api = Api::open(&sandbox);
    for origin in ["http://elsewhere.test", "http://127.0.0.1:1", "null"] {
        for route in ["GET /api/v1/apps", "POST /api/v1/apps", "OPTIONS /api/v1/apps"] {
            let answer = api.header(&format!("Origin: {origin}")).send(route, json!({"yaml": PAUSED_APP}));
            assert_eq!(answer.status, 403);
            assert!(!answer.head.contains("access-control") && !answer.head.contains("set-cookie"));
        }
    }
    assert_eq!(api.header(&format!("Origin: http://{}", api.address)).get("/apps")["items"], json!([]));
    assert_contains(&api.send("GET /", "").head, "frame-ancestors 'none'");
}

#[test]
fn bad_input_is_refused_with_its_field_named_and_changes_nothing() {
    let sandbox = Sandbox::new();
    let api = Api::open(&sandbox);
    api.post("/apps", json!({"yaml": PAUSED_APP, "tasks": tasks(["x"])}), 201);
    let long = json!({"tasks": tasks(["fine".into(), "x".repeat(200_000)])}).to_string();
    let many = json!({"tasks": tasks(0..=limits::HTTP_TASKS)}).to_string();
    for (route, body, status, named) in [
        ("POST /api/v1/apps/1/tasks", many.as_str(), 422, "tasks: 100001 in one request are past the limit"),
        ("GET /api/v1/apps/one/variables", "", 400, "one"),
        ("GET /api/v1/stream?app=2", "", 404, "app 2"),
        ("POST /api/v1/apps/1/tasks", r#"{"tasks": [{"body": "a"}, {"body": 7}]}"#, 422, "tasks[1].body"),
        ("POST /api/v1/apps/1/tasks", r#"{"tasks": [{"module": "work"}]}"#, 422, "missing field `body`"),
        ("POST /api/v1/apps/1/tasks", r#"{"tasks": [{"body": "a"#, 400, "tasks[0].body"),
        ("POST /api/v1/apps/1/tasks", &long, 422, "tasks[1]: a body of 200000 bytes is past the limit"),
        ("POST /api/v1/apps/1/tasks/cancel", r#"{"modul": "work"}"#, 422, "unknown field `modul`"),
        ("POST /api/v1/apps", r#"{"yaml": "moduls: {}"}"#, 422, "app.yaml:1"),
        ("GET /api/v1/apps/1/tasks?status=asleep", "", 400, "status"),
        ("GET /api/v1/apps/1/tasks?statu=failed", "", 400, "`statu`; this route takes module, status"),
        ("POST /api/v1/apps/1/tasks/cancel?status=running", "{}", 400, "unknown query parameter `status`"),
        ("POST /api/v1/validate", r#"{"yaml": "moduls: {}"}"#, 422, "app.yaml:1"),
        ("PUT /api/v1/remotes/far", r#"{"token": "a guess"}"#, 422, "token: this is not a join token"),
        ("POST /api/v1/clusters/local/allocate", r#"{"nodes": 1}"#, 404, "no cluster `local` is declared"),
        ("GET /api/v1/apps/1/tasks?limit=5000", "", 422, "limit"),
        ("GET /api/v1/apps/1/tasks?module=wrok", "", 404, "wrok"),
        ("GET /api/v1/tasks/seven", "", 400, "seven"),
    ] {
        assert_contains(api.send(route, body).json(status)["error"].as_str().unwrap(), named);
    }
    api.header("Idempotency-Key:").post("/apps/1/tasks/cancel", "{}", 400);
    assert_eq!(column(&sandbox.tasks(1), "status"), ["ready"]);
}

#[test]
fn an_oversized_body_is_refused_before_it_is_sent() {
    let sandbox = Sandbox::new();
    let api = Api::open(&sandbox);
    assert_contains(
        Answer::read(api.begin("POST /api/v1/apps", 1 << 40)).json(413)["error"].as_str().unwrap(),
        "limit",
    );
    assert_eq!(api.send("POST /api/v1/apps", "x".repeat(limits::HTTP_BODY_BYTES + 1)).status, 413);
    let app = json!({"yaml": PAUSED_APP}).to_string();
    api.post("/apps", " ".repeat(limits::HTTP_BODY_BYTES - app.len()) + &app, 201);
}

#[test]
fn a_head_is_taken_at_its_limit_and_refused_past_it() {
    let sandbox = Sandbox::new();
    let api = Api::open(&sandbox);
    let with_head_of = |bytes: usize| {
        let start = format!("GET /api/v1/status HTTP/1.0\r\n{}Padding: ", api.headers);
        let mut stream = api.connect();
        write!(stream, "{start}{}\r\n\r\n", "x".repeat(bytes - start.len() - 4)).unwrap();
        Answer::read(stream)
    };
    assert_eq!(with_head_of(limits::HTTP_HEAD_BYTES).status, 200);
    let refusal = with_head_of(limits::HTTP_HEAD_BYTES + 1).json(431);
    assert_contains(refusal["error"].as_str().unwrap(), &limits::HTTP_HEAD_BYTES.to_string());
    assert_eq!(with_head_of(100 * limits::HTTP_HEAD_BYTES).status, 431);
}

#[test]
fn one_connection_too_many_is_told_so_and_a_stranger_keeps_none() {
    let sandbox = Sandbox::new();
    let api = Api::open(&sandbox);
    let mut stranger = api.connect();
    stranger.write_all("GET /metrics HTTP/1.1\r\n\r\n".repeat(2).as_bytes()).unwrap();
    let answer = Answer::read(stranger);
    assert_eq!((answer.status, answer.body.contains("HTTP/1.1")), (401, false));

    // A stream has no time limit, so however slow the machine, these stay.
    let open_stream = || {
        let stream = api.begin("GET /api/v1/stream", 0);
        (Answer::status_of(stream.try_clone().unwrap()) == 200).then_some(stream)
    };
    let streams: Vec<_> = (0..limits::HTTP_CONNECTIONS).map(|_| wait_for("a stream", open_stream)).collect();
    let refusal = api.send("GET /api/v1/status", "").json(503);
    assert_contains(refusal["error"].as_str().unwrap(), &limits::HTTP_CONNECTIONS.to_string());
    drop(streams);
    wait_until("room again", || api.send("GET /api/v1/status", "").status == 200);
}

#[test]
fn clients_that_read_nothing_hold_a_bounded_number_of_long_answers() {
    let sandbox = Sandbox::new();
    sandbox.scalebox("run --wait -- head /dev/zero -c").stdin("30000000\n").ok();
    let api = Api::open(&sandbox);
    let idle: Vec<_> = (0..limits::HTTP_LONG_ANSWERS).map(|_| api.begin("GET /api/v1/tasks/1/stdout", 0)).collect();
    assert!(idle.iter().all(|stream| Answer::status_of(stream.try_clone().unwrap()) == 200));
    let refusal = api.send("GET /api/v1/apps/1/attempts?format=csv", "").json(503);
    assert_contains(refusal["error"].as_str().unwrap(), &limits::HTTP_LONG_ANSWERS.to_string());
    assert_eq!(api.get("/status")["apps"], 1);
    drop(idle);
    wait_until("room again", || api.send("GET /api/v1/apps/1/attempts?format=csv", "").status == 200);
}

#[test]
fn streams_that_are_not_read_hold_long_answers_too_and_one_that_had_to_wait_misses_nothing() {
    let sandbox = Sandbox::new();
    let api = Api::open(&sandbox);
    api.post("/apps", json!({"yaml": PAUSED_APP}), 201);
    // Control characters are six times as long in JSON: three shares, and more than the sockets take in.
    let event = json!({"app_id": 1, "tag": "long", "level": "info", "text": "\u{1}".repeat(1_000_000)});
    (0..2).for_each(|_| drop(api.post("/events", &event, 204)));
    let replay = || api.header("Last-Event-ID: 0").begin("GET /api/v1/stream", 0);
    let first_message =
        |stream: &mut dyn BufRead| stream.lines().map(Result::unwrap).find(|line| line.starts_with("event:")).unwrap();
    let idle: Vec<_> = (0..limits::HTTP_LONG_ANSWERS).map(|_| replay()).collect();
    let kinds: Vec<_> = idle.iter().map(|stream| first_message(&mut BufReader::new(stream))).collect();
    assert_eq!(kinds.iter().filter(|kind| *kind == "event: event").count(), limits::HTTP_LONG_ANSWERS / 3);
    let mut late = BufReader::new(replay());
    assert_eq!(first_message(&mut late), "event: app");
    drop(idle);
    let lines = late.lines().map(Result::unwrap);
    assert_eq!(lines.filter(|line| line.starts_with("id:")).take(2).collect::<Vec<_>>(), ["id: 1", "id: 2"]);
}

#[test]
fn only_an_admin_sees_settings_and_parameters() {
    let sandbox = Sandbox::new();
    let api = Api::open(&sandbox);
    let yaml = "modules: {work: {run: 'true', parameters: {api_key: '${KEY}'}, environments: ['KEY=${KEY}']}}\n\
                clusters: {local: {parameters: {api_key: '${KEY}'}}}";
    api.post("/apps", json!({"yaml": yaml, "variables": {"KEY": "s3cret"}, "tasks": tasks(["x"])}), 201);
    sandbox.scalebox("host set h0 api_key=s3cret").ok();
    sandbox.scalebox("app wait").ok();
    let mut routes = api.operations();
    routes.retain(|route| route.starts_with("GET") && !route.ends_with("/stream"));
    let telling = |api: &Api| {
        let tells =
            |route: &&String| api.send(&route.replace("{app}", "1").replace("{task}", "1"), "").body.contains("s3cret");
        routes.iter().filter(tells).map(|route| route.rsplit('/').next().unwrap()).collect::<Vec<_>>().join(" ")
    };
    assert_eq!(telling(&api), "modules clusters hosts");
    assert_eq!(telling(&api.token(&sandbox.scalebox("token create --role read-only").ok())), "");
}

#[test]
fn tasks_are_found_and_apps_are_pruned_and_a_reader_sees_no_command_line() {
    let sandbox = Sandbox::new();
    sandbox.scalebox("run --wait -- echo s3cret").stdin("a.fq\nb\n").ok();
    let api = Api::open(&sandbox);
    api.post("/apps/1/tasks", json!({"tasks": [{"body": "c", "fields": {"lane": "2"}}]}), 200);
    sandbox.scalebox("app wait 1").ok();
    let found = |query: &str| table(api.get(&format!("/apps/1/tasks?{query}"))["items"].as_array().unwrap(), "body");
    assert_eq!([found("body=*.fq"), found("field=lane%3D2")], [["a.fq"], ["c"]]);
    api.send("GET /api/v1/apps/1/tasks?field=lane", "").json(422);

    assert_eq!(api.get("/tasks/2")["records"][0]["command"], "echo s3cret b");
    let reader = api.token(&sandbox.scalebox("token create --role read-only").ok());
    assert!(reader.get("/tasks/2")["records"][0]["command"].is_null());
    assert!(reader.get("/apps/1/report")["ran"][0]["command"].is_null());
    assert!(reader.send("GET /api/v1/apps/1/attempts?format=jsonl", "").body.contains(r#""command":null"#));

    reader.post("/apps/prune", json!({"older_than": "0s"}), 403);
    api.post("/apps/prune", json!({"older_than": "soon"}), 422);
    assert_eq!(api.post("/apps/prune", json!({"older_than": "0s"}), 200)[0]["outcome"], "succeeded");
    assert_eq!(api.get("/apps")["items"], json!([]));
}

#[test]
fn a_name_stays_one_label_in_the_metrics() {
    let sandbox = Sandbox::new();
    let api = Api::open(&sandbox);
    api.post("/apps", json!({"yaml": json!({"name": "a\"} 1\nb\\", "modules": {"work": null}}).to_string()}), 201);
    assert_contains(&api.send("GET /metrics", "").body, r#"name="a\"} 1\nb\\",status"#);
}

#[test]
fn output_that_is_too_long_for_a_record_is_served_whole() {
    let sandbox = Sandbox::new();
    let printed = sandbox.scalebox("run --wait -k -- seq").stdin("100000\n1\n").ok();
    let api = Api::open(&sandbox);
    let stdout = |task: u64| api.send(&format!("GET /api/v1/tasks/{task}/stdout"), "").body;
    assert!(stdout(1) + &stdout(2) == printed);
    api.send("GET /api/v1/tasks/1/stdout?attempt=2", "").json(404);
    assert_contains(api.get("/tasks/1")["records"][0]["stdout"].as_str().unwrap(), "too long to show here");
}

#[test]
fn output_that_was_cut_is_not_served_as_the_whole() {
    let sandbox = Sandbox::new();
    sandbox.run_app("modules: {log: {run: 'printf %05000d 1', parameters: {output_text_size: 200}}}", "a", 0);
    let api = Api::open(&sandbox);
    let refusal = api.send("GET /api/v1/tasks/1/stdout", "").json(409);
    assert_contains(refusal["error"].as_str().unwrap(), "was cut from 5000 bytes");
    assert_eq!(api.get("/tasks/1")["records"][0]["stdout_cut_from"], 5000);
    assert_contains(&api.send("GET /api/v1/apps/1/attempts?format=jsonl", "").body, r#""stdout_cut_from":5000"#);
}

#[test]
fn a_body_that_starts_with_a_modules_name_stays_whole() {
    let sandbox = Sandbox::new();
    sandbox.run_app("modules: {review: , control: }", "", 0);
    Api::open(&sandbox).post("/apps/1/tasks", json!({"tasks": tasks(["control,s2", "case,s3"])}), 200);
    assert_eq!(routes(&sandbox.tasks(1)), ["review:case,s3", "review:control,s2"]);
}

#[test]
fn semaphores_groups_and_a_vtasks_own_names_are_those_of_the_command_line() {
    let sandbox = Sandbox::new();
    sandbox.app("modules: {head: {run: 'sleep 600', parameters: {vtask_role: head}}}");
    sandbox.scalebox("run x").ok();
    sandbox.wait_for_tasks(1, "running", 1);
    sandbox.scalebox(r#"semaphore create --app-id 1 '{"load/a": 1, "load/b": 5}'"#).ok();
    let api = Api::open(&sandbox);
    assert_eq!(api.post("/apps/1/semagroups/load%2F", json!({"step": "increment"}), 200), json!({"load/a": 2}));
    assert_eq!(api.post("/apps/1/semagroups/load%2F", json!({"step": "decrement"}), 200), json!({"load/b": 4}));
    assert_eq!(api.get("/apps/1/semagroups/load?show=min"), api.get("/apps/1/semaphores/load%2Fa"));
    assert_eq!(api.get("/apps/1/semagroups/(load%2F)a?show=diffmax"), json!({"(load/)a": 2}));

    api.send("PUT /api/v1/apps/1/variables/stage?vtask=1", json!({"value": "two"})).json(204);
    assert_eq!(sandbox.scalebox("vtask get-variable --vtask-id 1 stage").ok(), "two\n");
    assert_eq!(api.get("/apps/1/variables/stage?vtask=1"), json!({"stage": "two"}));
    api.send("GET /api/v1/apps/1/variables/stage", "").json(404);
    api.send("GET /api/v1/apps/2/variables/stage?vtask=1", "").json(404);
    api.send("PUT /api/v1/globals/stage", json!({"value": "all"})).json(204);
    assert_eq!([api.get("/globals"), api.get("/globals/stage")], [(); 2].map(|()| json!({"stage": "all"})));
    assert_eq!(api.get("/apps/1/variables"), json!({}));
}

#[test]
fn a_name_is_a_regex_only_when_the_request_says_so() {
    let sandbox = Sandbox::new();
    sandbox.run_app("modules: {work: }", "", 0);
    let api = Api::open(&sandbox);
    for place in ["/globals", "/apps/1/variables", "/apps/1/semaphores"] {
        let value = if place.ends_with("semaphores") { json!(5) } else { json!("5") };
        for name in ["css", "other"] {
            api.send(&format!("PUT /api/v1{place}/{name}"), json!({"value": value})).json(204);
        }
        for method in ["GET", "DELETE"] {
            api.send(&format!("{method} /api/v1{place}/c%2B"), "").json(404);
        }
        assert_eq!(api.get(&format!("{place}/c%2B?regex=true")), json!({"css": value}));
        api.send(&format!("DELETE /api/v1{place}/c%2B?regex=true"), "").json(204);
        assert_eq!(api.get(place), json!({"other": value}));
    }
    api.post("/apps/1/semaphores/o%2B/add", json!({"value": 1}), 404);
    assert_eq!(api.post("/apps/1/semaphores/o%2B/add?regex=true", json!({"value": 1}), 200), json!({"other": 6}));
}

#[test]
fn equal_tasks_of_one_request_are_separate_and_sending_them_again_adds_none() {
    let sandbox = Sandbox::new();
    let api = Api::open(&sandbox);
    api.post("/apps", json!({"yaml": PAUSED_APP, "tasks": tasks(["a", "b", "a"])}), 201);
    assert_eq!(column(&sandbox.tasks(1), "body"), ["a", "b", "a"]);
    for _ in 0..2 {
        api.post("/apps/1/tasks", json!({"tasks": tasks(["a", "b", "a", "b"])}), 200);
        assert_eq!(column(&sandbox.tasks(1), "body"), ["a", "b", "a", "b"]);
    }
}

#[test]
fn a_backup_from_the_api_can_be_restored() {
    let (sandbox, other) = (Sandbox::new(), Sandbox::new());
    let api = Api::open(&sandbox);
    let bodies = (0..50).map(|number| format!("{number:02}{}", "x".repeat(100_000)));
    api.post("/apps", json!({"yaml": PAUSED_APP, "tasks": tasks(bodies)}), 201);
    let mut answer = Vec::new();
    api.begin("POST /api/v1/backup", 0).read_to_end(&mut answer).unwrap();
    other.write("backup", &answer[answer.windows(4).position(|window| window == b"\r\n\r\n").unwrap() + 4..]);
    other.scalebox("server restore backup").ok();
    assert!(other.tasks(1) == sandbox.tasks(1));
}

#[test]
fn an_app_can_be_linked_to_another_server() {
    let (sandbox, far) = (Sandbox::new(), Sandbox::new());
    let _server = far.start_server("--listen 127.0.0.1:0");
    far.scalebox("run -- echo").ok();
    let [revoked, token] = [(); 2].map(|()| far.scalebox("token create --role remote").ok());
    far.scalebox("token revoke 1").ok();
    let api = Api::open(&sandbox);
    api.post("/apps", json!({"yaml": "modules: {work: }"}), 201);
    api.send("PUT /api/v1/remotes/far", json!({"token": revoked})).json(422);
    assert_eq!(api.send("PUT /api/v1/remotes/far", json!({"token": token})).json(200), json!({"unreachable": null}));
    api.send("PUT /api/v1/apps/1/remotes/far", json!({"app": "1"})).json(204);
    api.post("/apps/1/tasks", json!({"tasks": [{"body": "over", "headers": {"remote_cluster": "far"}}]}), 200);
    far.wait_for_tasks(1, "succeeded", 1);
    assert_eq!(far.scalebox("app output").ok(), "over\n");
}

#[test]
fn only_so_many_apps_have_series_and_those_with_work_come_first() {
    let sandbox = Sandbox::new();
    let api = Api::open(&sandbox);
    api.post("/apps", json!({"yaml": PAUSED_APP, "tasks": tasks(["x"])}), 201);
    (0..limits::APPS_IN_METRICS).for_each(|_| drop(api.post("/apps", json!({"yaml": PAUSED_APP}), 201)));
    let metrics = api.send("GET /metrics", "").body;
    assert_eq!(metrics.matches("scalebox_app_info{").count(), limits::APPS_IN_METRICS);
    assert_eq!([r#"app="1""#, r#"app="2""#].map(|label| metrics.contains(label)), [true, false]);
}

#[test]
fn the_listening_port_sends_plain_http_to_https() {
    let sandbox = Sandbox::new();
    let _server = sandbox.start_server("--listen 127.0.0.1:0");
    let answer = Api { address: sandbox.server_address(), headers: String::new() }.send("GET /api/v1/status", "");
    assert_eq!((answer.status, answer.body.contains("https://")), (400, true));
}

#[test]
fn a_new_app_changes_no_value_of_a_cluster_under_another() {
    let sandbox = Sandbox::new();
    let api = Api::open(&sandbox);
    let app = |site: &str| {
        let modules = "modules: {work: {slots: [absent], run: 'true', parameters: {start_task: a}}}";
        json!({"yaml": format!("clusters: {{local: {{parameters: {{site: {site}}}}}}}\n{modules}")})
    };
    assert_contains(&api.post("/apps", app("a"), 201)["warnings"].to_string(), "changed site of cluster local");
    assert_contains(&api.post("/apps", app("b"), 422).to_string(), "site of cluster local from `a` to `b`");
    api.post("/apps", app("a"), 201);
}

#[test]
fn a_request_gives_its_variables_to_the_app_that_it_creates_or_revives() {
    let sandbox = Sandbox::new();
    let api = Api::open(&sandbox);
    let yaml = "modules: {m: {run: 'echo ${WHO-nobody}'}}";
    api.post("/apps", json!({"yaml": yaml, "variables": {"A=B": "1"}}), 422);
    api.post("/apps", json!({"yaml": yaml, "variables": {"WHO": "creator"}}), 201);
    let work_and_cancel = |body: &str| {
        sandbox.shell(&format!("scalebox task add --app-id 1 {body} && scalebox app wait 1")).ok();
        api.post("/apps/1/cancel", "", 204);
    };
    work_and_cancel("a");
    api.send("PUT /api/v1/apps/1/status", json!({"status": "RUNNING", "variables": {"WHO": "reviver"}})).json(204);
    work_and_cancel("b");
    api.post("/apps/1/resume", "", 204);
    work_and_cancel("c");
    assert_eq!(sandbox.scalebox("app output -k").ok(), "creator\nreviver\nnobody\n");
}

#[test]
fn a_mistyped_name_is_refused_as_on_the_command_line() {
    let sandbox = Sandbox::new();
    let api = Api::open(&sandbox);
    let yaml = "modules: {m: {run: 'true', parameters: {re_run: never}}}";
    for (request, input, meant) in [
        ("POST /api/v1/apps", json!({"yaml": yaml}), "rerun"),
        ("PUT /api/v1/quotas/survey", json!({"limits": {"mem": 1}}), "mem_gb"),
        ("PATCH /api/v1/hosts/h0", json!({"parameters": {"total.cpus": "2"}}), "total.cpu"),
    ] {
        assert_contains(&api.send(request, input).json(422).to_string(), &format!("did you mean `{meant}`?"));
    }
    sandbox.scalebox("quota show survey").fails(2);
}

#[test]
fn vtasks_are_moved_by_a_drain_and_by_a_restart() {
    let fleet = Fleet::new(&["n1", "n2"]);
    let api = Api::open(&fleet);
    let app = fleet.run(&crate::sick_hosts::pipeline("./await go"), r#"a,{"to_host":"n1"}"#);
    fleet.wait_for_tasks(app, "succeeded", 1);
    assert_eq!(api.send("POST /api/v1/vtasks/1/retry?restart=true", "").status, 204);
    fleet.wait_for_lines("staged", 2);
    assert_eq!(api.send("POST /api/v1/hosts/n2/drain?move=true", "").status, 204);
    assert_eq!(fleet.wait_for_lines("staged", 3), ["a n1", "a n2", "a n1"]);
}
