//! `clusters.NAME`, with its hosts.

use crate::app::entry;
use crate::reader::Reader;
use crate::report::Severity;
use crate::setting_table::DATA_ROOT;
use crate::settings::flatten;
use crate::yaml::{Entry, Node, Value};
use scalebox_model::{
    ClusterSpec, HostSpec, check_cluster_parameter, check_host_name, check_host_parameter, near_miss,
};
use std::collections::BTreeMap;

pub(crate) const CLUSTER_KEYS: &[&[&str]] = &[&["label"], &["parameters"], &["hosts"], &["backend"]];
pub(crate) const HOST_KEYS: &[&[&str]] = &[&["ip_addr"], &["uname"], &["port"], &["role"], &["label"], &["parameters"]];

pub(crate) fn declared_data_root<'n>(root: &'n Node, cluster: &str) -> Option<&'n Node> {
    let parameters =
        ["clusters", cluster, "parameters"].iter().try_fold(root, |node, key| Some(&entry(node, key)?.node))?;
    DATA_ROOT.iter().find_map(|key| Some(&entry(parameters, key)?.node))
}

pub(crate) fn read_clusters(reader: &mut Reader, node: &Node) -> Vec<ClusterSpec> {
    reader.map(node).iter().map(|cluster| read_cluster(reader, cluster)).collect()
}

fn read_cluster(reader: &mut Reader, Entry { key: name, at, node }: &Entry) -> ClusterSpec {
    reader.check(*at, check_host_name(name));
    let fields = reader.fields(node, CLUSTER_KEYS, |key| {
        (DATA_ROOT.contains(&key) || ["uname", "port"].contains(&key)).then(|| "; it belongs under `parameters`".into())
    });
    let backend = crate::backend::read_backend(reader, fields.get("backend"));
    let mut hosts = Vec::<HostSpec>::new();
    for entry in reader.map(fields.get("hosts")) {
        let host = read_host(reader, &entry);
        if host.is_head
            && let Some(head) = hosts.iter().find(|other| other.is_head)
        {
            reader.error(entry.at, format!("a cluster has one head, and `{}` is that already", head.name));
        }
        hosts.push(host);
    }
    let entries = reader.map(fields.get("parameters"));
    check_parameters(reader, &entries, check_cluster_parameter);
    let parameters = read_parameters(reader, entries);
    ClusterSpec { name: name.clone(), label: reader.string(fields.get("label")), parameters, hosts, backend }
}

fn read_host(reader: &mut Reader, Entry { key: name, at, node }: &Entry) -> HostSpec {
    reader.check(*at, check_host_name(name));
    let fields = reader.fields(node, HOST_KEYS, |_| None);
    let mut entries = reader.map(fields.get("parameters"));
    for key in ["uname", "port"] {
        entries.push(Entry { key: key.into(), at: fields.get(key).at, node: fields.get(key).clone() });
    }
    check_parameters(reader, &entries, check_host_parameter);
    let role = reader.text(fields.get("role"));
    let is_head = role.is_some_and(|role| role.eq_ignore_ascii_case("head"));
    if let Some(role) = role.filter(|_| !is_head) {
        let message = format!("`role: {role}` makes an ordinary host: the only role is `head`");
        let severity = if near_miss(role, ["head"]).is_some() { Severity::Error } else { Severity::Warning };
        reader.add(severity, fields.get("role").at, message);
    }
    HostSpec {
        name: name.clone(),
        address: reader.string(fields.get("ip_addr")),
        is_head,
        label: reader.string(fields.get("label")),
        parameters: read_parameters(reader, entries),
    }
}

fn check_parameters(reader: &mut Reader, entries: &[Entry], check: fn(&str, &str) -> Result<(), String>) {
    for Entry { key, at, node } in entries.iter().cloned().flat_map(flatten) {
        if !matches!(node.value, Value::Invalid) {
            reader.check(at, check(&key, &node.to_text()));
        }
    }
}

fn read_parameters(reader: &mut Reader, entries: Vec<Entry>) -> BTreeMap<String, String> {
    let mut parameters = BTreeMap::new();
    for Entry { mut key, at, node } in entries.into_iter().flat_map(flatten) {
        let mut value = node.to_text();
        if DATA_ROOT.contains(&key.as_str()) {
            (key, value) = (DATA_ROOT[0].into(), reader.path_text(&value));
        } else if key == "port" && node.as_text().is_some() && !value.parse::<u16>().is_ok_and(|port| port > 0) {
            reader.error(node.at, format!("`{value}` is not a port, from 1 to 65535"));
        } else if key.split('.').next() == Some("backend") {
            reader.error(at, "`backend` belongs beside `parameters`, not under it");
        }
        if parameters.insert(key.clone(), value.clone()).is_some_and(|earlier| earlier != value) {
            reader.error(at, format!("`{key}` is set twice, to different values"));
        }
    }
    parameters
}
