//! The HTTP API, through a client that speaks just enough HTTP/1.0.

use crate::support::*;
use serde_json::{Value, json};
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

    fn begin(&self, request: &str, body_bytes: usize) -> TcpStream {
        let mut stream = TcpStream::connect(&self.address).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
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
    assert!(lines.any(|line| line.contains("PAUSED")));
    api.post("/events", json!({"app_id": 1, "tag": "note", "level": "info", "text": "two\nlines"}), 204);
    assert!(lines.any(|line| line.contains(r"two\nlines")));
    api.post("/apps/1/resume", "", 204);
    assert!(lines.any(|line| line.contains(r#""succeeded":1"#)));
    let replay = reader.header("Last-Event-ID: 0").begin("GET /api/v1/stream", 0);
    assert!(BufReader::new(replay).lines().any(|line| line.unwrap().contains(r"two\nlines")));
    sandbox.scalebox("token revoke 1").ok();
    assert!(lines.all(|line| line != ": quiet"));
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
    for (path, methods) in api.get("/openapi.json")["paths"].as_object().unwrap() {
        let path = path.replace(['{', '}'], "");
        routes.extend(methods.as_object().unwrap().keys().map(|method| format!("{} {path}", method.to_uppercase())));
    }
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
    for (route, body, status, named) in [
        ("POST /api/v1/apps/1/tasks", r#"{"tasks": [{"body": "a"}, {"body": 7}]}"#, 422, "tasks[1].body"),
        ("POST /api/v1/apps/1/tasks", r#"{"tasks": [{"module": "work"}]}"#, 422, "missing field `body`"),
        ("POST /api/v1/apps/1/tasks", r#"{"tasks": [{"body": "a"#, 400, "tasks[0].body"),
        ("POST /api/v1/apps/1/tasks", &long, 422, "tasks[1]: a body of 200000 bytes is past the limit"),
        ("POST /api/v1/apps/1/tasks/cancel", r#"{"modul": "work"}"#, 422, "unknown field `modul`"),
        ("POST /api/v1/apps", r#"{"yaml": "moduls: {}"}"#, 422, "app.yaml:1"),
        ("GET /api/v1/apps/1/tasks?status=asleep", "", 400, "status"),
        ("GET /api/v1/apps/1/tasks?limit=5000", "", 422, "limit"),
        ("GET /api/v1/apps/1/tasks?module=wrok", "", 404, "wrok"),
        ("GET /api/v1/tasks/seven", "", 400, "seven"),
    ] {
        assert_contains(api.send(route, body).json(status)["error"].as_str().unwrap(), named);
    }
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
    assert_eq!(api.send("POST /api/v1/apps", "x".repeat(17 << 20)).status, 413);
}

#[test]
fn the_listening_port_sends_plain_http_to_https() {
    let sandbox = Sandbox::new();
    let _server = sandbox.start_server("--listen 127.0.0.1:0");
    let answer = Api { address: sandbox.server_address(), headers: String::new() }.send("GET /api/v1/status", "");
    assert_eq!((answer.status, answer.body.contains("https://")), (400, true));
}
